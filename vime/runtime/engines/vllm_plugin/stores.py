"""Keeps the rendezvous stores of an engine with several nodes or data-parallel ranks off other interfaces."""

import importlib
import os
from datetime import timedelta
from typing import Any

from vime.runtime.system.environment import ENGINE_STORES_VARIABLE, SCRATCH_VARIABLE
from vime.runtime.system.network import listen


def bind_stores() -> None:
    """Replaces the store behind torch's tcp:// rendezvous, which listens on every interface."""
    if ENGINE_STORES_VARIABLE in os.environ:
        rendezvous: Any = importlib.import_module("torch.distributed.rendezvous")
        rendezvous._create_c10d_store = _open_store


def _open_store(address: str, port: int, rank: int, world_size: int, timeout: timedelta, use_libuv: bool = True) -> Any:
    from torch.distributed import FileStore, TCPStore

    if address.startswith("127.") and (folder := os.environ.get(SCRATCH_VARIABLE)):
        # The TCP store would query DNS even for loopback. Nothing holds the port, so two engines may pick the same.
        store = FileStore(os.path.join(folder, f"{os.environ[ENGINE_STORES_VARIABLE]}-{port}"), world_size)
        store.set_timeout(timeout)
        return store
    listener = listen(address, port).detach() if rank == 0 else None
    return TCPStore(address, port, world_size, rank == 0, timeout, master_listen_fd=listener, use_libuv=use_libuv)
