"""OpenAI's HTTP API, translated into calls of our own client."""
