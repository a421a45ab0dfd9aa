"""Starts Ray actors on the nodes that the layout gives, and converts their failures to JobErrors."""

import os
import pkgutil
import sys
import traceback
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from vime.runtime.output.paths import Output
from vime.runtime.system.errors import CrashError, JobError
from vime.runtime.system.hooks import holds_another_vime
from vime.runtime.system.processes import collect_rarely
from vime.runtime.system.storage import retry_storage
from vime.spec.job_file import JobFile
from vime.spec.planning.layout import node_resource


class Actor:
    """An object in a process of its own, pinned to a node. The layout assigns its devices; Ray only counts them."""

    def __init__(self, name: str, compiled: JobFile, node: str, num_devices: int) -> None:
        self.name = f"{name} on {node}"
        self.log = Output.of(compiled.job).logs / f"{node}.log"
        place = next((n for n in ray.nodes() if n["Alive"] and node_resource(node) in n["Resources"]), None)
        if not place:
            raise CrashError(f"{node} has left Ray, so {name} cannot start there; see {self.log}")
        self.address: str = place["NodeManagerAddress"]
        self._handle = _RemoteHolder.options(
            num_cpus=0,
            resources={compiled.job.hardware.resource: num_devices},
            scheduling_strategy=NodeAffinitySchedulingStrategy(place["NodeID"], soft=False),
        ).remote(str(self.log))

    async def create(self, class_path: str, *args: Any) -> None:
        """Builds the object. Its class is given by name, so the driver need not import the actor's libraries."""
        await self._result(self._handle.create.remote(class_path, *args))

    async def call(self, method: str, *args: Any) -> Any:
        return await self._result(self._handle.call.remote(method, *args))

    async def _result(self, reference: Any) -> Any:
        try:
            return await reference
        except RayTaskError as error:
            cause = error.cause
            if isinstance(cause, JobError):
                is_named = self.name in str(cause)
                raise type(cause)(str(cause) if is_named else f"{self.name}: {cause}") from None
            raise JobError(f"{self.name} could not start: {type(cause).__name__}: {cause}") from None
        except RayError as error:
            cause = "its node is down" if "node has died" in str(error) else "it was killed, or ran out of memory"
            raise ActorDied(f"{self.name} died: {cause}. See {self.log}") from None


class ActorDied(CrashError):
    """An actor's process has ended. This error is more useful than those of the peers that fail with it."""


class _Holder:
    """The Ray actor behind an Actor. It holds the object, and sends the process's output to the node's log."""

    def __init__(self, log: str) -> None:
        self.log = log
        collect_rarely()
        if holds_another_vime([os.getcwd()]):
            os.environ["PYTHONSAFEPATH"] = "1"  # vLLM runs `python -m`, and loads vime's plugin in that process
        descriptor = retry_storage(Path(log), lambda: os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666))
        for stream in (sys.stdout, sys.stderr):
            os.dup2(descriptor, stream.fileno())

    def create(self, class_path: str, *args: Any) -> None:
        self.held = pkgutil.resolve_name(class_path)(*args)

    def call(self, method: str, *args: Any) -> Any:
        try:
            return getattr(self.held, method)(*args)
        except JobError:
            raise
        except BaseException as error:  # torch's checkpoints raise one that is no Exception
            traceback.print_exc()
            # As text: the driver may not have the library that the error's class belongs to.
            raise CrashError(
                f"{type(error).__name__}: {str(error).strip()[-1000:]}\nThe traceback is in {self.log}"
            ) from None


_RemoteHolder: Any = ray.remote(_Holder)
