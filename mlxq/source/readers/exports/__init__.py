"""Readers of the TQ and int8 manifests."""
