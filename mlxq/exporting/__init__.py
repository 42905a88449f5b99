"""Other tools' formats. Only `api` imports this."""
