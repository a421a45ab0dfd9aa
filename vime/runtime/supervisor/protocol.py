"""The heartbeat between supervisors: a worker sends its state, and the head replies with its own. Both are signed."""

import hashlib
import hmac
import json
import secrets
import socket
import socketserver
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from ..system.verdict import Verdict

HEARTBEAT_SECONDS = 0.5
# A node that sends nothing for this long is lost. Each node measures that on its own clock.
SILENCE_SECONDS = 30
_TIMEOUT_SECONDS = 5
_MAX_BYTES = 1 << 20


@dataclass
class WorkerState:
    node: str
    digest: str  # of its compiled files
    process: str  # a random id of its supervisor
    round: str = ""  # the head's round that it follows
    has_joined: bool = False  # that round's Ray cluster
    verdict: Verdict | None = None  # a failure on this node
    num_restarts: int = 0  # that the job has used. A head that was started again learns it from here
    is_leaving: bool = False
    stop_reason: str | None = None
    progress: tuple[int, str] = (0, "")


@dataclass(frozen=True)
class HeadState:
    attempt: str = ""  # a random id of this start, which is also written to the output
    round: str = ""  # a random id of one run of Ray and the driver. Empty until the head owns the output
    num_restarts: int = 0
    is_ray_up: bool = False
    ray_folder: str = ""
    messages: tuple[str, ...] = ()  # the last few lines about a stop, which every node prints
    verdict: Verdict | None = None  # the job's


class WrongToken(Exception):
    """The other side signs with another RAY_AUTH_TOKEN."""


def _signature(token: str, nonce: bytes, body: bytes) -> bytes:
    return hmac.new(token.encode(), nonce + body, hashlib.sha256).hexdigest().encode()


def _encode(token: str, nonce: bytes, state: WorkerState | HeadState) -> bytes:
    body = json.dumps(asdict(state)).encode()
    return _signature(token, nonce, body) + b" " + body + b"\n"


def _decode(token: str, nonce: bytes, line: bytes) -> dict[str, Any]:
    signature, _, body = line.rstrip(b"\n").partition(b" ")
    if not line.endswith(b"\n") or len(signature) != 64:
        raise ConnectionError("this is not a whole message from a supervisor")
    if not hmac.compare_digest(signature, _signature(token, nonce, body)):
        raise WrongToken
    fields: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in json.loads(body).items()}
    return fields | {"verdict": fields["verdict"] and Verdict(**fields["verdict"])}


def _nonce() -> bytes:
    """A random challenge against replay: each side's signature covers the other side's nonce."""
    return secrets.token_hex(16).encode() + b"\n"


def exchange(source: str, head: tuple[str, int], token: str, state: WorkerState) -> HeadState:
    with socket.create_connection(head, _TIMEOUT_SECONDS, (source, 0)) as line, line.makefile("rb") as reader:
        ours = _nonce()
        line.sendall(ours + _encode(token, reader.readline(64), state))
        return HeadState(**_decode(token, ours, reader.readline(_MAX_BYTES)))


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    request_queue_size = 4096


def serve(
    address: tuple[str, int], token: str, answer: Callable[[WorkerState], HeadState], rejected: set[str]
) -> socketserver.TCPServer:
    """Answers heartbeats in background threads. Callers with a wrong token get their addresses added to `rejected`."""

    class Handler(socketserver.StreamRequestHandler):
        timeout = _TIMEOUT_SECONDS

        def handle(self) -> None:
            with suppress(OSError):  # the caller tries again, or counts as lost
                self.wfile.write(ours := _nonce())
                theirs = self.rfile.readline(64)
                try:
                    reply = answer(WorkerState(**_decode(token, ours, self.rfile.readline(_MAX_BYTES))))
                except WrongToken:
                    rejected.add(self.client_address[0])
                    reply = HeadState()
                self.wfile.write(_encode(token, theirs, reply))

    server = _Server(address, Handler)
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    return server
