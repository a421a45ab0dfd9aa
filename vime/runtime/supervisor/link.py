"""The line between supervisors: a worker sends one signed message, and the head answers with one."""

import hashlib
import hmac
import json
import secrets
import socket
import socketserver
import threading
from collections.abc import Callable
from typing import Any

BEAT_SECONDS = 0.5
# A node that has not been heard for this long is lost. Only durations are measured, each on its own node.
SILENCE_SECONDS = 30
_TIMEOUT_SECONDS = 5
_MAX_BYTES = 1 << 20

Message = dict[str, Any]


class WrongToken(Exception):
    """The other side signs with another RAY_AUTH_TOKEN."""


def _signature(token: str, nonce: bytes, body: bytes) -> bytes:
    return hmac.new(token.encode(), nonce + body, hashlib.sha256).hexdigest().encode()


def _seal(token: str, nonce: bytes, message: Message) -> bytes:
    body = json.dumps(message).encode()
    return _signature(token, nonce, body) + b" " + body + b"\n"


def _unseal(token: str, nonce: bytes, line: bytes) -> Message:
    signature, _, body = line.rstrip(b"\n").partition(b" ")
    if not line.endswith(b"\n") or len(signature) != 64:
        raise ConnectionError("this is not a whole message from a supervisor")
    if not hmac.compare_digest(signature, _signature(token, nonce, body)):
        raise WrongToken
    return dict(json.loads(body))


def _nonce() -> bytes:
    """Each side signs over the other's, so a recorded message is of no use later."""
    return secrets.token_hex(16).encode() + b"\n"


def exchange(source: str, head: tuple[str, int], token: str, message: Message) -> Message:
    with socket.create_connection(head, _TIMEOUT_SECONDS, (source, 0)) as line, line.makefile("rb") as reader:
        ours = _nonce()
        line.sendall(ours + _seal(token, reader.readline(64), message))
        return _unseal(token, ours, reader.readline(_MAX_BYTES))


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    request_queue_size = 4096


def serve(
    address: tuple[str, int], token: str, answer: Callable[[Message], Message], on_wrong_token: Callable[[str], None]
) -> socketserver.TCPServer:
    class Handler(socketserver.StreamRequestHandler):
        timeout = _TIMEOUT_SECONDS

        def handle(self) -> None:
            try:
                self.wfile.write(ours := _nonce())
                theirs = self.rfile.readline(64)
                try:
                    reply = answer(_unseal(token, ours, self.rfile.readline(_MAX_BYTES)))
                except WrongToken:
                    on_wrong_token(self.client_address[0])
                    reply = {}
                self.wfile.write(_seal(token, theirs, reply))
            except OSError:
                pass  # the caller tries again, or falls silent

    server = _Server(address, Handler)
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    return server
