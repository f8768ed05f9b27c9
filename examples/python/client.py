"""Stats or taps a namespace through Borough's gRPC API.

    pip install grpcio grpcio-tools
    python -m grpc_tools.protoc -I ../../proto --python_out=. --pyi_out=. --grpc_python_out=. \\
        borough/v1/telemetry.proto
    kubectl port-forward -n team-a pod/borough-main-0 7443 &
    python client.py stat team-a
    python client.py tap team-a --count 10
"""

import argparse
import json
import subprocess
import sys
import threading
import time

import grpc
from borough.v1 import telemetry_pb2 as messages
from borough.v1 import telemetry_pb2_grpc as services

RENEWAL_SECONDS = 20


def mint(right: str, namespace: str) -> dict[str, str]:
    """A ticket, which counts for a minute, and the roots to check the plane against."""
    command = ["borough", "token", right, "--namespace", namespace, "--output", "json"]
    minted: dict[str, str] = json.loads(subprocess.check_output(command))
    return minted


def bearer(ticket: dict[str, str]) -> tuple[tuple[str, str]]:
    return (("authorization", f"Bearer {ticket['token']}"),)


def stat(channel: grpc.Channel, ticket: dict[str, str]) -> None:
    request = messages.StatRequest(namespace=ticket["namespace"])
    for row in services.StatServiceStub(channel).Stat(request, metadata=bearer(ticket)).rows:
        print(f"{row.resource.name}: {row.requests} requests, {row.failures} failed")


def tap(channel: grpc.Channel, ticket: dict[str, str], count: int | None) -> None:
    stub, namespace, shown = services.TapServiceStub(channel), ticket["namespace"], 0

    def keep_renewing(tap_id: int) -> None:
        while True:
            time.sleep(RENEWAL_SECONDS)
            request = messages.RenewRequest(tap_id=tap_id)
            stub.Renew(request, metadata=bearer(mint("tap", namespace)))

    for response in stub.Tap(messages.TapRequest(namespace=namespace), metadata=bearer(ticket)):
        match response.WhichOneof("message"):
            case "started":
                tap_id = response.started.tap_id
                threading.Thread(target=keep_renewing, args=[tap_id], daemon=True).start()
            case "dropped":
                print(f"{response.dropped} requests were left out", file=sys.stderr)
            case "event":
                exchange = response.event.exchange
                print(exchange.status, exchange.method, exchange.path, flush=True)
                shown += 1
        if shown == count:
            return


def main() -> None:
    parser = argparse.ArgumentParser(description="Stats or taps a namespace.")
    parser.add_argument("right", choices=["stat", "tap"])
    parser.add_argument("namespace")
    parser.add_argument("--address", default="localhost:7443")
    parser.add_argument("--count", type=int, help="end a tap after this many requests")
    args = parser.parse_args()

    try:
        ticket = mint(args.right, args.namespace)
        roots = grpc.ssl_channel_credentials(ticket["roots"].encode())
        name = ("grpc.ssl_target_name_override", ticket["serverName"])
        with grpc.secure_channel(args.address, roots, [name]) as channel:
            if args.right == "stat":
                stat(channel, ticket)
            else:
                tap(channel, ticket, args.count)
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)  # `borough` has said why.
    except grpc.RpcError as error:
        sys.exit(f"{error.code().name}: {error.details()}")


if __name__ == "__main__":
    main()
