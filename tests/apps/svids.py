"""Uses the pod's Workload API through PyPI's `spiffe`, and prints what it finds as JSON.

watch             checks both kinds of SVID each time that the X.509 one or its bundle changes
discover ISSUER   verifies a token with PyJWT, knowing only its issuer
dial HOST PORT    shakes hands with a TLS server, without the app's certificate and with it
"""

import json
import os
import queue
import socket
import ssl
import sys
import tempfile
import urllib.request

import jwt
from cryptography.hazmat.primitives.serialization import Encoding
from spiffe import JwtSvid, WorkloadApiClient
from spiffe.workloadapi.x509_context import X509Context

AUDIENCE = "vault"


def roots_of(x509: X509Context) -> list[str]:
    domain = x509.default_svid.spiffe_id.trust_domain
    bundle = x509.x509_bundle_set.get_bundle_for_trust_domain(domain)
    return [root.public_bytes(Encoding.PEM).decode() for root in bundle.x509_authorities]


def tls_context(x509: X509Context, protocol: int, shows_svid: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata="".join(roots_of(x509)))
    if shows_svid:
        with tempfile.TemporaryDirectory() as folder:
            chain, key = os.path.join(folder, "chain"), os.path.join(folder, "key")
            x509.default_svid.save(chain, key, Encoding.PEM)
            context.load_cert_chain(chain, key)
    return context


def shake_hands_with_self(x509: X509Context) -> str:
    """Has OpenSSL verify the SVID as a server's and as a client's. Returns the client's ID."""
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    context = tls_context(x509, ssl.PROTOCOL_TLS_CLIENT, shows_svid=True)
    context.check_hostname = False
    client = context.wrap_bio(down, up)
    context = tls_context(x509, ssl.PROTOCOL_TLS_SERVER, shows_svid=True)
    server = context.wrap_bio(up, down, server_side=True)
    for end in [client, server] * 3:
        try:
            end.do_handshake()
        except ssl.SSLWantReadError:
            pass
    return dict(server.getpeercert()["subjectAltName"])["URI"]


def watch(api: WorkloadApiClient) -> None:
    updates = queue.Queue()
    api.stream_x509_contexts(updates.put, updates.put, retry_connect=False)
    while True:
        x509 = updates.get()
        if isinstance(x509, Exception):
            raise x509
        token = api.fetch_jwt_svid({AUDIENCE}).token
        domain = x509.default_svid.spiffe_id.trust_domain
        keys = api.fetch_jwt_bundles().get_bundle_for_trust_domain(domain)
        ids = [
            shake_hands_with_self(x509),
            str(api.validate_jwt_svid(token, AUDIENCE).spiffe_id),
            str(JwtSvid.parse_and_validate(token, keys, {AUDIENCE}).spiffe_id),
        ]
        print(json.dumps({"ids": ids, "roots": roots_of(x509)}), flush=True)


def discover(api: WorkloadApiClient, issuer: str) -> None:
    # The plane's own certificate is from its CA. A hosted copy would have a public one.
    context = tls_context(api.fetch_x509_context(), ssl.PROTOCOL_TLS_CLIENT, shows_svid=False)
    url = f"{issuer}/.well-known/openid-configuration"
    with urllib.request.urlopen(url, context=context, timeout=30) as response:
        discovery = json.load(response)
    token = api.fetch_jwt_svid({AUDIENCE}).token
    keys = jwt.PyJWKClient(discovery["jwks_uri"], ssl_context=context)
    claims = jwt.decode(
        token,
        keys.get_signing_key_from_jwt(token).key,
        algorithms=discovery["id_token_signing_alg_values_supported"],
        audience=AUDIENCE,
        issuer=discovery["issuer"],
    )
    print(json.dumps(claims))


def dial(api: WorkloadApiClient, host: str, port: str) -> None:
    x509 = api.fetch_x509_context()
    outcomes = {}
    for name, shows_svid in [("anonymous", False), ("app", True)]:
        context = tls_context(x509, ssl.PROTOCOL_TLS_CLIENT, shows_svid)
        context.set_alpn_protocols(["h2"])
        connection = socket.create_connection((host, int(port)), timeout=30)
        with context.wrap_socket(connection, server_hostname=host) as tls:
            # In TLS 1.3 a client hears of a refusal only when it reads.
            try:
                outcomes[name] = "answered" if tls.recv(1) else "closed"
            except ssl.SSLError as error:
                outcomes[name] = str(error)
    print(json.dumps(outcomes))


if __name__ == "__main__":
    command = {"watch": watch, "discover": discover, "dial": dial}[sys.argv[1]]
    with WorkloadApiClient() as client:
        command(client, *sys.argv[2:])
