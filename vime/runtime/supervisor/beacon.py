"""Under a platform, the head tells the other nodes its address and Ray's token through a file in the output."""

import contextlib
import json
import secrets
import shutil
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..system.environment import own_address
from ..system.errors import JobError
from ..system.records import BEACON
from ..system.storage import read_json, write_whole

REFRESH_SECONDS = 1.0
_FILE = "head.json"


def read_beacon(output: Path) -> dict[str, Any]:
    """Reads the head's address and token, if there are any. A file that never changes is an earlier start's."""
    try:
        return read_json(output / BEACON / _FILE)
    except PermissionError:
        raise JobError(f"{output / BEACON} belongs to another user; run all nodes as one user") from None


@contextlib.contextmanager
def beacon(output: Path, token: str | None, is_needed: Callable[[], bool]) -> Iterator[None]:
    """Keeps rewriting the file while `is_needed()`. `token` is None if every node has it already."""
    folder, is_over = output / BEACON, threading.Event()
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(mode=0o700)

    def refresh() -> None:
        while not is_over.is_set():
            if is_needed():
                with contextlib.suppress(OSError):
                    folder.mkdir(mode=0o700, exist_ok=True)  # an earlier head removes it as it ends
                    fields = {"address": own_address(), "token": token, "beat": secrets.token_hex(8)}
                    write_whole(folder / _FILE, json.dumps(fields), mode=0o600)
            is_over.wait(REFRESH_SECONDS)

    thread = threading.Thread(target=refresh, daemon=True)
    try:
        if token and folder.stat().st_mode & 0o077:
            raise JobError(
                f"the storage of {output} cannot keep a file from other users, so it cannot share Ray's token; "
                "give every node the same RAY_AUTH_TOKEN, from `openssl rand -hex 32`"
            )
        thread.start()
        yield
    finally:
        is_over.set()
        if thread.is_alive():
            thread.join(5)
        shutil.rmtree(folder, ignore_errors=True)
