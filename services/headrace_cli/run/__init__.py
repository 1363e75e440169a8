"""`headrace run`: answers a file of prompts through the batch API, and writes a file of answers."""
