"""Turns an output format, tools or labels into what holds a reply to them: a grammar, a schema or forced tokens."""
