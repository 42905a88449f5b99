"""Other tools' checkpoints and manifests, one file a format. `contents` tells them apart."""
