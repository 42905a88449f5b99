"""Other tools' checkpoints and manifests as `export` writes them, one file a format."""
