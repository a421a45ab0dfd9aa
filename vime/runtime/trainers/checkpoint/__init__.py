"""Saves and loads blocks in torch's distributed checkpoint format, which Megatron calls torch_dist."""

import pickle
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from vime.runtime.system.errors import CrashError, JobError
from vime.runtime.trainers.checkpoint.planners import Block, LoadPlanner, SavePlanner
from vime.runtime.trainers.checkpoint.writer import Writer


def save_blocks(
    blocks: list[Block], folder: Path, read: Callable[[Tensor], Tensor], group: ProcessGroup
) -> dict[Path, int]:
    """Writes this rank's blocks, and returns its file's CRC-32.

    `read` copies a block to the host, and the ranks exchange their plans over `group`.
    """
    writer = Writer(folder)
    try:
        save({}, storage_writer=writer, planner=SavePlanner(blocks, read), process_group=group)
    except CheckpointException as error:  # the storage may be back after a restart
        raise CrashError(f"cannot write the checkpoint {folder}: {_first_cause(error)}") from None
    return writer.checksums


@torch.no_grad()
def load_blocks(blocks: list[Block], folder: Path) -> None:
    saved = saved_shapes(folder)
    for block in blocks:
        if (shape := saved.get(block.key)) is None:
            raise JobError(f"the checkpoint {folder} lacks {block.key}; was it saved by this trainer, for this model?")
        unpadded = (min(shape[0], block.shape[0]), *shape[1:]) if block.may_be_padded else shape
        if unpadded != block.shape:
            raise JobError(f"{block.key} is {shape} in the checkpoint {folder}, but {block.shape} in the model")
    try:
        load({}, storage_reader=FileSystemReader(folder), planner=LoadPlanner(blocks))
    except CheckpointException as error:
        kind = CrashError if isinstance(cause := _first_cause(error), OSError) else JobError
        raise kind(f"cannot read the checkpoint {folder}: {cause}") from None


def _first_cause(error: CheckpointException) -> BaseException:
    return next(iter(error.failures.values()))[0]


def saved_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    try:
        entries = FileSystemReader(folder).read_metadata().state_dict_metadata
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise JobError(f"{folder} is not a whole torch_dist checkpoint: {error}") from None
    return {key: tuple(e.size) for key, e in entries.items() if isinstance(e, TensorStorageMetadata)}
