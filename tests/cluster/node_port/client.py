"""Asks for each URL with a cookie and the headers of the kubelet, and prints the answer."""

import ssl
import sys
from urllib.error import HTTPError
from urllib.request import Request, urlopen

HEADERS = {"User-Agent": "kube-probe/1.34", "X-Key": "k", "Cookie": "mine"}
context = ssl.create_default_context()
context.check_hostname = False
context.verify_mode = ssl.CERT_NONE
for url in sys.argv[1:]:
    try:
        response = urlopen(Request(url, headers=HEADERS), timeout=20, context=context)
        print(response.status, response.read().decode().strip())
    except HTTPError as refusal:
        print(refusal.code, refusal.read().decode().strip())
