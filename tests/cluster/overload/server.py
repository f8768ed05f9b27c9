"""Answers at 8080, sends without end at 8081, never reads at 8082, and closes at once at 8083."""

import asyncio
import resource
import socket

BLOCK = b"x" * 16384


async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    await reader.readuntil(b"\r\n\r\n")
    writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
    writer.close()


async def pour(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        while True:
            writer.write(BLOCK)
            await writer.drain()
    except (OSError, asyncio.IncompleteReadError):
        writer.close()


async def ignore(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    await asyncio.sleep(600)
    writer.close()


async def close(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    writer.close()


async def main() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    for port, serve in [(8083, close), (8082, ignore), (8081, pour), (8080, answer)]:
        listener = socket.create_server(("0.0.0.0", port))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8192)
        await asyncio.start_server(serve, sock=listener, backlog=4096)
    await asyncio.sleep(3600)


asyncio.run(main())
