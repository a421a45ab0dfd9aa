"""Estimates the host memory of a trainer's node."""

from vime.spec.models import Job
from vime.spec.models.architecture import Architecture
from vime.spec.models.defaults import with_values
from vime.spec.models.hardware import GIB
from vime.spec.planning.memory.engine import generating
from vime.spec.planning.memory.phase import Phase, count_parameters, item_size
from vime.spec.planning.memory.trainer import MASTER_AND_ADAM_BYTES, count_trained, training

PROCESS_OVERHEAD = 4 * GIB  # of host memory


def host(job: Job, shape: Architecture) -> Phase:
    """The host memory of the node with the most trainer ranks."""
    train, largest = job.train, max(job.cluster.node_sizes)
    ranks, on_device = min(train.devices, largest), training(job, shape)
    total, is_sharded = count_parameters(shape).total, train.backend == "fsdp"
    parts: dict[str, float] = {}
    if train.offload.optimizer:
        # torch rounds each pinned tensor up to a power of two, which adds about a third. FSDP pins the weights too.
        rounding = (8 if train.backend == "fsdp" else 4) / 3 * job.hardware.is_ascend
        copies = train.parallel.tensor if train.lora else 1
        state = count_trained(job, shape) * copies * (MASTER_AND_ADAM_BYTES + 4 + rounding)  # with gradients
        frozen = total * item_size(job) * (1 + job.hardware.is_ascend / 3) * (is_sharded and bool(train.lora))
        parts["optimizer"] = (state + frozen) * ranks / train.devices
    if train.offload.reference and job.loads_reference:
        parts["reference"] = ranks * (4 * total / train.devices if is_sharded else on_device.parts["weights"])
    if not job.hardware.is_ascend:
        engines = min(job.rollout.devices, largest) * generating(job, shape).total
        return Phase.of("host", parts | {"trainers": ranks * on_device.total, "engines": engines})
    if job.is_colocated:
        parts["idle trainers"] = ranks * on_device.state
    elif train.offload.parameters:
        parts["idle trainers"] = ranks * on_device.parts.get("weights", 0)
    return Phase.of("host", parts | {"processes": ranks * PROCESS_OVERHEAD})


def less_host_memory(job: Job, shape: Architecture, capacity: int) -> str:
    """Returns a hint to use less host memory. It advises removing an offload only if host and devices then fit."""
    fixes, device = ["spread the trainer over more nodes"], job.hardware.device_memory
    for key in (f"train.offload.{name}" for name, is_on in job.train.offload if is_on):
        changed = with_values(job, {key: False})
        fits_device = not device or training(changed, shape).total <= device
        if fits_device and host(changed, shape).total <= capacity:
            fixes.append(f"remove {key}")
    return ", or ".join(fixes)
