"""Ports on loopback for the ranks of `mlx.launch`."""

import socket
from contextlib import suppress


def two_free_ports():
    while True:
        with socket.create_server(("127.0.0.1", 0)) as first, suppress(OSError, OverflowError):
            port = first.getsockname()[1]
            socket.create_server(("127.0.0.1", port + 1)).close()
            return port
