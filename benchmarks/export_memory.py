"""The memory that `vime export` needs for the addition job's model, with small shards."""

import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.figures import Figure, in_new_process, watch_memory
from benchmarks.runs import ADDITION
from vime.runtime.output.checkpoints.manifest import Manifest
from vime.runtime.output.checkpoints.settings import learning_settings
from vime.runtime.output.checkpoints.store import TRAINER
from vime.runtime.output.paths import Output
from vime.runtime.system.network import free_port_block
from vime.spec.job_file import JobFile
from vime.spec.loading.loader import load

SHARD_BYTES = 16 << 20


def measure(folder: Path) -> Iterator[Figure]:
    for backend in ("fsdp", "megatron"):
        changes = [f"output_root={folder}", f"train.backend={backend}", f"cluster.ports.base={free_port_block()}"]
        in_new_process(_save, compiled := JobFile.of(load(ADDITION, changes).job))
        peak, size, seconds = in_new_process(_export, output := Output.of(compiled.job))
        basis = f"{peak / 1e6:.0f} MB, {size / 1e6:.0f} MB; {seconds:.0f} s"
        yield Figure.at_most(f"Export from {backend}: peak memory over the model's size", peak / size, 0.5, basis)
        shutil.rmtree(output.root)


def _save(compiled: JobFile) -> None:
    from vime.runtime.trainers.rank import TrainerRank

    output = Output.of(compiled.job)
    (rank := TrainerRank(compiled, 0)).start("127.0.0.1")
    checksums = rank.save(output.checkpoint(1) / TRAINER)
    Manifest(step=1, settings=learning_settings(compiled.job)).seal(output.checkpoint(1), checksums)
    output.job_file.write_text(compiled.to_json())


def _export(output: Output) -> tuple[int, int, float]:
    from vime.runtime.driver.export import export

    growth, start = watch_memory(), time.monotonic()
    export(output, None, output.model, SHARD_BYTES, {})
    return growth(), sum(file.stat().st_size for file in output.model.glob("*.safetensors")), time.monotonic() - start
