"""Usage: caller.py PATH HOST...

Asks each host for PATH/TIME four times a second, and logs `TIME HOST STATUS`, with 0 for no answer.
While the file /tmp/pause exists it sends nothing, and says so with a file /tmp/paused-HOST.
"""

import http.client
import itertools
import os
import sys
import threading
import time
from pathlib import Path

# So both old connections and new ones meet each fault.
REQUESTS_PER_CONNECTION = 10


def ask(connection: http.client.HTTPConnection, path: str) -> int:
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        response.read()
        return response.status
    except (OSError, http.client.HTTPException):
        connection.close()
        return 0


def call_for_ever(host: str, path: str) -> None:
    connection = http.client.HTTPConnection(host, 8080, timeout=3)
    for count in itertools.count():
        while Path("/tmp/pause").exists():
            Path(f"/tmp/paused-{host}").touch()
            time.sleep(0.25)
        if count % REQUESTS_PER_CONNECTION == 0:
            connection.close()
        started = time.time()
        status = ask(connection, f"{path}/{started}")
        # One write, so that the threads' lines do not mix.
        os.write(1, f"{started} {host} {status}\n".encode())
        time.sleep(0.25)


for name in sys.argv[2:]:
    threading.Thread(target=call_for_ever, args=[name, sys.argv[1]]).start()
