"""Requests in no protocol's terms: their checks and jobs, and the events that their answers are made of."""
