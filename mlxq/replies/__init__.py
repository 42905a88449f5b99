"""The one path from a conversation to a reply, for `generate`, `chat` and `serve`."""
