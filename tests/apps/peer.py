"""Tells what addresses a program sees, as JSON.

peer.py serve ADDRESS PORT   listens in the background over TCP and UDP, and prints its address
peer.py call HOST PORT       prints both ends as it sees them, and as the server does
peer.py send HOST PORT       prints what the server answers over UDP
"""

import json
import os
import socket
import sys
import threading


def ends(connection: socket.socket) -> dict[str, object]:
    return {"own": connection.getsockname()[:2], "peer": connection.getpeername()[:2]}


def echo(datagrams: socket.socket) -> None:
    while True:
        datagrams.sendto(*datagrams.recvfrom(100))


def serve(address: str, port: int) -> None:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, port), family=family)
    datagrams = socket.socket(family, socket.SOCK_DGRAM)
    datagrams.bind((address, port))
    print(json.dumps(listener.getsockname()[:2]), flush=True)
    if os.fork():
        return
    threading.Thread(target=echo, args=[datagrams]).start()
    while True:
        with listener.accept()[0] as connection:
            connection.recv(100)
            connection.sendall(json.dumps(ends(connection)).encode())


def call(host: str, port: int) -> None:
    try:
        connection = socket.create_connection((host, port), timeout=10)
    except OSError as error:
        print(json.dumps({"error": type(error).__name__, "number": error.errno}))
        return
    client = ends(connection)
    connection.sendall(b"hello\n")
    print(json.dumps({"client": client, "server": json.load(connection.makefile())}))


def send(host: str, port: int) -> None:
    datagrams = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    datagrams.settimeout(2)
    datagrams.sendto(b'"echo"', (host, port))
    print(datagrams.recv(100).decode())


{"serve": serve, "call": call, "send": send}[sys.argv[1]](sys.argv[2], int(sys.argv[3]))
