"""Read a source lazily, and write a folder safely."""
