"""Answers /NEXT/REST once NEXT has answered /REST. It passes traceparent on, and makes no span."""

from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import Request, urlopen


class Hop(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        service, _, rest = self.path[1:].partition("/")
        if service:
            headers = {"traceparent": self.headers["traceparent"]}
            urlopen(Request(f"http://{service}:8080/{rest}", headers=headers)).read()
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()


ThreadingHTTPServer(("", 8080), Hop).serve_forever()
