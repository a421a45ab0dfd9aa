"""Keeps the rendezvous stores of an engine with several nodes or data-parallel ranks off other interfaces."""

import importlib
import os
from datetime import timedelta
from typing import Any

from vime.runtime.system.environment import ENGINE_STORES_VARIABLE


def bind_stores() -> None:
    """Replaces the store behind torch's tcp:// rendezvous, which listens on every interface."""
    if ENGINE_STORES_VARIABLE in os.environ:
        rendezvous: Any = importlib.import_module("torch.distributed.rendezvous")
        rendezvous._create_c10d_store = _open_store


def _open_store(address: str, port: int, rank: int, world_size: int, timeout: timedelta, use_libuv: bool = True) -> Any:
    from vime.runtime.transports.rendezvous import open_store

    return open_store(address, port, rank, world_size, timeout, os.environ[ENGINE_STORES_VARIABLE], use_libuv)
