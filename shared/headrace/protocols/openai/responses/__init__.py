"""OpenAI's Responses API. A response is a chat request with one choice, whose input is kept for the next turn."""
