"""Serves HTTP at 8080 and TLS 1.2 at 8443, and logs each request. Only `X-Key: k` gets a 200."""

import os
import signal
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200 if self.headers["X-Key"] == "k" else 500)
        self.end_headers()
        self.wfile.write(b"secret")

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        print(self.path, code, self.headers["Cookie"], flush=True)


Path("/tmp/pem").write_text(os.environ["PEM"])
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.maximum_version = ssl.TLSVersion.TLSv1_2
context.load_cert_chain("/tmp/pem")
secure = ThreadingHTTPServer(("0.0.0.0", 8443), Handler)
secure.socket = context.wrap_socket(secure.socket, server_side=True)
for server in [secure, ThreadingHTTPServer(("0.0.0.0", 8080), Handler)]:
    threading.Thread(target=server.serve_forever, daemon=True).start()
signal.signal(signal.SIGTERM, lambda *_: None)
signal.pause()
