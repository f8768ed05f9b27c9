"""Answers /NEXT/REST?QUERY with its own name, and what NEXT answers to /REST?QUERY."""

from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import urlopen


class Hop(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        path, mark, query = self.path.partition("?")
        service, _, rest = path[1:].partition("/")
        body = b"python"
        if service:
            body += b" " + urlopen(f"http://{service}:8080/{rest}{mark}{query}").read()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


ThreadingHTTPServer(("", 8080), Hop).serve_forever()
