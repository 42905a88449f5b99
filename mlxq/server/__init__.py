"""OpenAI's HTTP API for one model."""
