"""Writes down each request that reaches it, on a volume that outlives its pod.

A line is `TIME CALLER SENT`, from a path that ends in `/CALLER/SENT`.
"""

import os
import signal
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

LEDGER = os.open("/data/ledger", os.O_WRONLY | os.O_CREAT | os.O_APPEND)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        *_, caller, sent = self.path.split("/")
        os.write(LEDGER, f"{time.time()} {caller} {sent}\n".encode())
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


signal.signal(signal.SIGTERM, lambda *_: sys.exit())
ThreadingHTTPServer(("", 8080), Handler).serve_forever()
