"""Every use of another library's private names and internal formats. `tests/upstream` checks each."""
