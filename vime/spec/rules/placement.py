"""Rules on how the trainer and the engines share the devices."""

from vime.spec.models import Job
from vime.spec.planning.layout import devices_per_replica, trainer_size
from vime.spec.rules.base import Problems, error, rule, warning
from vime.spec.rules.cluster import device_ids


def _devices_used(job: Job) -> int:
    return trainer_size(job) + (0 if job.is_colocated else job.rollout.devices)


@rule("error", after=[device_ids])
def too_few_devices(job: Job) -> Problems:
    """The job needs more devices than the cluster has.

    Ray would wait for them forever. Decoupled, the trainer and the engines each need their own devices.

    Fails: train.devices=8; rollout.devices=4
    Passes: train.devices=8; placement=colocated
    """
    total, train, rollout = sum(job.cluster.node_sizes), trainer_size(job), job.rollout.devices
    if _devices_used(job) <= total:
        return
    keys = ["train.devices", "rollout.devices", "cluster"]
    if train > total:
        message = f"the trainer needs {train} devices, but the cluster has {total}"
    elif train == total:
        message = f"the trainer takes all {total} of the cluster's devices, and leaves none to generate"
    else:
        keys = ["rollout.devices", "train.devices", "cluster"]
        message = f"{train} devices to train and {rollout} to generate make {train + rollout}, of {total}"
    if not job.trains:
        yield error(keys, message, f"set rollout.devices to at most {total}, or add nodes")
    elif job.is_colocated:
        yield error(keys, message, f"set train.devices to at most {total}, or add nodes")
    else:
        fixes = [f"keep train.devices + rollout.devices within {total}"] * (total > 1)
        fixes += ["set placement: colocated and remove rollout.devices"] * (train <= total)
        yield error(keys, message, ", or ".join([*fixes, "add nodes"]))


@rule("error", after=[too_few_devices])
def colocated_devices(job: Job) -> Problems:
    """Colocated engines are not on exactly the trainer's devices.

    Each engine takes its weights from the trainer ranks that share its devices.

    Fails: placement=colocated; train.devices=8; rollout.devices=4
    Passes: placement=colocated; train.devices=8
    """
    if job.is_colocated and job.rollout.devices != job.train.devices:
        message = f"the trainer has {job.train.devices} devices, but its engines have {job.rollout.devices}"
        yield error("rollout.devices", message, "remove rollout.devices: colocated, it follows train.devices")


@rule("error")
def colocated_overlap(job: Job) -> Problems:
    """`train.overlap` is on in a colocated job.

    Colocated engines sleep while the trainer runs, so generation cannot run ahead of training.

    Fails: placement=colocated; train.overlap=true
    Passes: placement=decoupled; train.overlap=true
    """
    if job.is_colocated and job.train.overlap:
        message = "colocated engines sleep while the trainer works, so they cannot overlap with it"
        yield error("train.overlap", message, "remove train.overlap, or set placement: decoupled")


@rule("warning", after=[colocated_devices])
def idle_devices(job: Job) -> Problems:
    """Some of the cluster's devices are idle.

    They are reserved for the job, and usually paid for.

    Fails: cluster.hardware=a3; train.devices=4; rollout.devices=4
    Passes: cluster.hardware=a3; train.devices=8; rollout.devices=8
    """
    total, used = sum(job.cluster.node_sizes), _devices_used(job)
    # A count that does not divide is an error of its own, and fixing it changes this sum.
    divides = not (trainer_size(job) % devices_per_replica(job) or job.rollout.devices % job.rollout.devices_per_engine)
    if used < total and divides:
        keys = ["train.devices"] if job.is_colocated else ["rollout.devices", "train.devices"]
        hint = "use them (see `vime plan --suggest`), or list only those to use in cluster.devices"
        yield warning(keys, f"{total - used} of the cluster's {total} devices are idle", hint)
