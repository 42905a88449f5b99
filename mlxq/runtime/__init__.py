"""A loaded model at work: decoding, conversations, shards and the server."""
