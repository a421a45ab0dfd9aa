"""The Device seam: all that differs between an NPU and the CPU that stands in for it."""

from vime.runtime.devices.base import Device, EngineLaunch
from vime.runtime.errors import JobError
from vime.spec.job_file import JobFile

__all__ = ["Device", "EngineLaunch", "device_of"]


def device_of(compiled: JobFile, node: str) -> Device:
    """Imports are late, since each device's libraries exist only on its own machines."""
    if compiled.job.hardware.is_ascend:
        raise JobError(f"the bundled runtime cannot run on {compiled.job.cluster.hardware} yet")
    from vime.runtime.devices.cpu.device import CpuDevice

    return CpuDevice(compiled, node)
