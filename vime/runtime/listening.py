"""Takes one of the job's ports."""

import os
import socket

from vime.runtime.errors import JobError


def listen(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        return socket.create_server((address, port), family=family)
    except OSError as error:
        raise JobError(
            f"cannot listen on {address}:{port} ({os.strerror(error.errno or 0)}); "
            "if another job has that port, give this one its own cluster.ports.base"
        ) from None
