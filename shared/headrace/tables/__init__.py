"""Reads and writes tables in the formats that people keep them in, and stores the progress of answering one."""
