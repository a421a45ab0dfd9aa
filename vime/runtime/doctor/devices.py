"""Checks that the node's NPUs are present, of the right kind, healthy and free."""

import re
from pathlib import Path

from vime.runtime.doctor.base import Problems, Site, error, listed, warning
from vime.runtime.doctor.npu_smi import UNKNOWN_FORMAT, Chip, read_chips, read_driver_version, run_npu_smi
from vime.runtime.doctor.software import release
from vime.runtime.system.environment import visible_id
from vime.spec.backends.engine_args import graph_mode
from vime.spec.models.hardware import HARDWARE

DEVICE_FOLDER = Path("/dev")
FIRST_DRIVER_WITH_IPC = (25, 3)
FIRST_DRIVER_FOR_GRAPHS = (25, 5, 1)
# An idle device shows up to 3.4 GiB in use. A container does not see other people's processes, only their memory.
IDLE_MIB = 5 << 10
BUSY_SHARE = 0.25

_GENERATIONS = {"a2": r"(Ascend)?910B\d.*", "a3": r"Ascend910(_9\d+)?"}


def check_devices(site: Site) -> Problems:
    if not site.job.hardware.is_ascend:
        return
    text, failure = run_npu_smi(site.job)
    chips = read_chips(text)
    num_present = len(chips) or len(list(DEVICE_FOLDER.glob("davinci[0-9]*")))
    key = "cluster.devices" if site.node.devices == site.job.cluster.devices else "this node's `devices`"
    if absent := [device for device in map(visible_id, site.node.devices) if device >= num_present]:
        yield error(
            f"this node shows {num_present} NPUs, so it has no device {listed(absent)}"
            + (f" ({failure})" if failure else ""),
            f"ids count the devices that are present, from 0: correct {key}, or check the driver",
        )
    elif not chips:
        cause = failure or UNKNOWN_FORMAT
        yield warning(f"the devices' health and use are not checked: {cause}", "look at `npu-smi info`")
    used = sorted(map(visible_id, site.training_devices | site.engine_devices))
    ours = {device: chips[device] for device in used if device < len(chips)}
    yield from _check_kind(site, list(ours.values()))
    has_spare = len(chips) > len(ours)
    avoid = f"leave it out of {key}" + ("" if has_spare else " and lay the job out on fewer devices")
    for device, chip in ours.items():
        yield from _check_chip(f"device {device} (NPU {chip.card}, chip {chip.index})", chip, avoid)
    if driver := read_driver_version(text):
        yield from _check_driver(site, driver)


def _check_driver(site: Site, driver: str) -> Problems:
    if site.job.is_colocated and release(driver) < FIRST_DRIVER_WITH_IPC:
        yield error(
            f"the driver is {driver}, and a colocated job shares weights in a way that needs 25.3.RC1",
            "update the driver, or set placement: decoupled",
        )
    if site.engine_devices and "PIECEWISE" in graph_mode(site.job) and release(driver) < FIRST_DRIVER_FOR_GRAPHS:
        yield warning(
            f"the driver is {driver}, and before 25.5.1 an engine can run out of streams as it captures its graphs",
            "update the driver, or set rollout.eager: true",
        )


def _check_kind(site: Site, chips: list[Chip]) -> Problems:
    if not chips:
        return
    job, chip = site.job, min(chips, key=lambda chip: chip.total_mib)
    ours = job.hardware.image_suffix
    found = next((name for name, pattern in _GENERATIONS.items() if re.fullmatch(pattern, chip.name)), None)
    if found != ours:
        is_wrong_image = found and job.container and job.container.image.endswith(f"-{ours}")
        fix = f"set cluster.hardware: {_hardware_of(found, chip)}" if found else "vime is made for 910B and 910C"
        yield (error if is_wrong_image else warning)(f"the devices are {chip.name}, which is no {ours}", fix)
    elif chip.total_mib << 20 < (job.hardware.device_memory or 0):
        fitting = _hardware_of(ours, chip)
        yield warning(
            f"the devices have {chip.total_mib >> 10} GiB, less than lint assumed for {job.cluster.hardware}",
            f"set cluster.hardware: {fitting}"
            if fitting != job.cluster.hardware
            else "check that the figures of `vime plan` fit in that",
        )


def _hardware_of(generation: str, chip: Chip) -> str:
    is_small = chip.total_mib << 20 < (HARDWARE[generation].device_memory or 0)
    return "a2-32g" if generation == "a2" and is_small else generation


def _check_chip(name: str, chip: Chip, avoid: str) -> Problems:
    if chip.health != "OK":
        yield (error if chip.health.lower() == "critical" else warning)(
            f"{name} reports the health {chip.health}",
            f"see `npu-smi info -t health -i {chip.card} -c {chip.index}`, or {avoid}",
        )
    if chip.processes or chip.used_mib > IDLE_MIB:
        user = f"process {listed(chip.processes)}" if chip.processes else "a process that is not visible here"
        yield (error if chip.used_mib > BUSY_SHARE * chip.total_mib else warning)(
            f"{name} is in use by {user}: {chip.used_mib:,} of {chip.total_mib:,} MiB",
            f"wait for that to end, or {avoid}",
        )
