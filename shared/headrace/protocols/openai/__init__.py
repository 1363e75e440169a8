"""OpenAI's bodies as neutral requests, and neutral events as OpenAI's replies."""
