"""Answers /NEXT/REST with its own name, and what the Service NEXT answers to /REST."""

from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import urlopen


class Hop(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        service, _, rest = self.path[1:].partition("/")
        body = b"python"
        if service:
            body += b" " + urlopen(f"http://{service}:8080/{rest}").read()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


ThreadingHTTPServer(("", 8080), Hop).serve_forever()
