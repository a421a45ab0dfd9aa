"""How many HCCL broadcasts one weight update takes, at Qwen3-30B-A3B's shapes and without its weights."""

import sys
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.figures import Figure, in_new_process
from vime.runtime.models.checkpoint import checkpoint_views
from vime.runtime.transports.completeness import with_share
from vime.runtime.transports.endpoint import Endpoint
from vime.spec.job_file import JobFile
from vime.spec.loading.loader import load
from vime.spec.models.architecture import Architecture

SPEC = Path(__file__).resolve().parents[1] / "specs" / "qwen3-30b-a3b.yaml"
TARGET = 299


def measure(folder: Path) -> Iterator[Figure]:
    num_tensors, sizes = in_new_process(broadcast_sizes, JobFile.of(load(SPEC).job))
    basis = f"{num_tensors:,} tensors, {sum(sizes) / 1e9:.1f} GB, at most {max(sizes) / 1e6:.0f} MB at once"
    yield Figure.at_most("Qwen3-30B-A3B: a sender's broadcasts in a weight update", len(sizes), TARGET, basis)


def broadcast_sizes(compiled: JobFile) -> tuple[int, list[int]]:
    """One sender's number of tensors, and the bytes of each broadcast. The NPU, HCCL and an engine are mocks."""
    assert compiled.job.model.shape
    tensors, sizes = empty_checkpoint(compiled.job.model.shape), []
    with mock.patch.dict(sys.modules, torch_npu=mock.Mock()):
        from vime.runtime.transports.hccl import HcclBroadcast

        sender = HcclBroadcast(compiled, rank=0)
        sender.group = mock.Mock(broadcast=lambda tensor, src, stream: sizes.append(tensor.nbytes))
        sender.engines = [mock.Mock(Endpoint)]
        sender.team = mock.Mock(gather=lambda fields: [fields])
        own = with_share({name: list(tensor.shape) for name, tensor in tensors}, sender.shares[0])
        sender.send((name, tensor) for name, tensor in tensors if name in own)
    return len(own), sizes


def empty_checkpoint(shape: Architecture) -> list[tuple[str, Tensor]]:
    """The tensors that a trainer exports, on torch's meta device."""
    with torch.device("meta"):
        config = AutoConfig.for_model(**shape.model_dump(mode="json", exclude_none=True))
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return [view for name, tensor in model.named_parameters() for view in checkpoint_views(name, tensor)]
