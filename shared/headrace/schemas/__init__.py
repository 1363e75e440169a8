"""JSON Schemas: read in any dialect, brought as near as a grammar can come, and checked against a reply."""
