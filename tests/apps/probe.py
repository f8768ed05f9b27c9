"""Asks each ADDRESS:PORT for an answer twice a second, for a quarter of an hour at most.

Each try logs one line: the target's place among the arguments, and the start of what came back.
"""

import os
import socket
import struct
import sys
import threading
import time

HTTP = b"GET / HTTP/1.0\r\n\r\n"
POSTGRES_ASKS_FOR_TLS = struct.pack("!II", 8, 80877103)
QUESTIONS = {5432: POSTGRES_ASKS_FOR_TLS, 6379: b"PING\r\n"}


def answer(address: str, port: int) -> str:
    try:
        with socket.create_connection((address, port), timeout=2) as connection:
            connection.sendall(QUESTIONS.get(port, HTTP))
            return connection.recv(12).decode("latin-1").encode("unicode_escape").decode()
    except OSError:
        return ""


def probe(place: int, target: str) -> None:
    address, _, port = target.rpartition(":")
    end = time.monotonic() + 900
    while time.monotonic() < end:
        # One write, so that the threads' lines do not mix.
        os.write(1, f"{place} {answer(address, int(port))}\n".encode())
        time.sleep(0.5)


for place, target in enumerate(sys.argv[1:]):
    threading.Thread(target=probe, args=[place, target]).start()
