"""Verifies the checkpoint of a resume on all of a job's nodes, each of which reads a part of its files."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from vime.runtime.driver.actors import Actor
from vime.runtime.driver.prepare import finish_preparing
from vime.runtime.output.checkpoints.manifest import READERS, Damaged, Manifest
from vime.runtime.output.paths import Output
from vime.runtime.system.environment import START_FILE
from vime.runtime.system.errors import JobError, JobStopped
from vime.runtime.system.records import require_ownership
from vime.runtime.system.storage import StorageError
from vime.spec.job_file import JobFile

log = logging.getLogger(__name__)


def settled_start(compiled: JobFile, job_file: Path, attempt: str, stop_file: Path) -> Manifest:
    """The manifest that the job starts from. `prepare` leaves a resume on several nodes to this, once Ray is up."""
    if not (path := job_file.with_name(START_FILE)).exists():

        def verify(manifest: Manifest, folder: Path) -> None:
            log.info(f"verifying {folder.name} on {len(compiled.layout.nodes)} nodes")
            suspects = asyncio.run(_suspects(compiled, manifest, folder, stop_file.exists))
            confirm(suspects, manifest, folder)
            require_ownership(Output.of(compiled.job).root, attempt)

        finish_preparing(job_file, verify, log.info)
    return Manifest.model_validate_json(path.read_bytes())


async def _suspects(
    compiled: JobFile, manifest: Manifest, folder: Path, is_stopped: Callable[[], bool]
) -> dict[str, str]:
    """The files that are not as they were saved, each with the node that read it."""
    nodes, names = [node.name for node in compiled.layout.nodes], list(manifest.files)

    async def read(index: int) -> dict[str, str]:
        actor = Actor("the checkpoint's reader", compiled, nodes[index], num_devices=0)
        await actor.create(f"{__name__}:Reader", manifest, folder)
        return dict.fromkeys(await actor.call("damaged", names[index :: len(nodes)]), nodes[index])

    reading = asyncio.gather(*map(read, range(min(len(nodes), len(names)))))
    while not reading.done():
        if is_stopped():
            raise JobStopped(f"{folder.name} was still being verified, and nothing has changed")
        await asyncio.wait([reading], timeout=0.5)
    return {name: node for found in reading.result() for name, node in found.items()}


def confirm(suspects: dict[str, str], manifest: Manifest, folder: Path) -> None:
    """Reads the first suspect again on the head, so that a node's broken mount does not cost a sound checkpoint."""
    if suspects:
        manifest.verify(folder, [name := min(suspects)])
        raise JobError(
            f"{suspects[name]} cannot read {folder / name} as it was saved, but the head can; check that node's storage"
        )


class Reader:
    def __init__(self, manifest: Manifest, folder: Path) -> None:
        self.verify = partial(manifest.verify, folder)

    def damaged(self, names: list[str]) -> list[str]:
        with ThreadPoolExecutor(READERS) as pool:
            return [name for name, is_sound in zip(names, pool.map(self._is_sound, names), strict=True) if not is_sound]

    def _is_sound(self, name: str) -> bool:
        try:
            self.verify([name])
        except (Damaged, StorageError):
            return False
        return True
