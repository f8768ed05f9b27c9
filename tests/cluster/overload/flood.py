"""Puts one overload on the Service api, holds it for three seconds, and ends.

The arguments are `heads`, `readers` or `idle`, and the number of connections.
"""

import contextlib
import resource
import socket
import sys
import time

STREAMS = 1000
# `GET / http`, and then a header `a` with a value of 150,000 bytes.
BLOCK = bytes([0x82, 0x84, 0x86, 0, 1, ord("a"), 0x7F, 0xF1, 0x92, 0x09]) + b"x" * 150_000
HEADERS, SETTINGS, CONTINUATION = 1, 4, 9
END_HEADERS = 4
FRAGMENT = 16384


def frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return (
        len(payload).to_bytes(3, "big") + bytes([kind, flags]) + stream.to_bytes(4, "big") + payload
    )


def send_heads(connection: socket.socket, streams: int) -> None:
    connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(SETTINGS, 0, 0, b""))
    for stream in range(1, 2 * streams, 2):
        for start in range(0, len(BLOCK), FRAGMENT):
            kind = CONTINUATION if start else HEADERS
            flags = END_HEADERS if start + FRAGMENT >= len(BLOCK) else 0
            connection.sendall(frame(kind, flags, stream, BLOCK[start : start + FRAGMENT]))


load, count = sys.argv[1], int(sys.argv[2])
_, most = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
address = (socket.gethostbyname("api"), {"readers": 8081, "heads": 8082, "idle": 8083}[load])
held = []
for _ in range(count):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
    connection.settimeout(30)
    connection.connect(address)
    held.append(connection)
    # A proxy that is short of memory resets the connection.
    with contextlib.suppress(ConnectionError):
        if load == "heads":
            send_heads(connection, STREAMS // count)
            continue
        if load == "readers":
            connection.sendall(b"GET / HTTP/1.1\r\n\r\n")
        connection.recv(1)
time.sleep(3)
