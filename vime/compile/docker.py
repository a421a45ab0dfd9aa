"""The values in a node's docker.sh."""

import posixpath
from dataclasses import dataclass
from typing import Any

from vime.spec.job_file import JobFile
from vime.spec.layout import NodeLayout
from vime.spec.models import Job
from vime.spec.models.base import as_tuple
from vime.spec.models.inputs import is_folder

# Where the generated folder is inside the container.
JOB_FOLDER = "/opt/vime-job"

_DRIVER_DEVICES = ("/dev/davinci_manager", "/dev/devmm_svm", "/dev/hisi_hdc")
_DRIVER_PATHS = ("/usr/local/Ascend/driver", "/usr/local/dcmi", "/etc/ascend_install.info")


@dataclass(frozen=True)
class Mount:
    source: str
    target: str
    is_read_only: bool

    def __str__(self) -> str:
        """As `--mount` takes it, which refuses a missing source where `-v` would create it."""
        fields = ["type=bind", f"source={self.source}", f"target={self.target}"]
        quoted = ['"{}"'.format(f.replace('"', '""')) if set(f) & set(',"\r\n') else f for f in fields]
        return ",".join(quoted + ["readonly"] * self.is_read_only)


def container_name(job: Job, node: NodeLayout) -> str:
    return f"vime-{job.name}-{node.name}-{job.cluster.ports.base}"


def docker_context(compiled: JobFile, node: NodeLayout) -> dict[str, Any]:
    job = compiled.job
    assert job.container
    devices = [*(f"/dev/davinci{device}" for device in node.devices), *_DRIVER_DEVICES]
    is_hub_used = not all(map(is_folder, (job.model.path, job.model.weights, job.model.reference)))
    return {
        "container": job.container,
        "container_name": container_name(job, node),
        "job_folder": JOB_FOLDER,
        "devices": devices if job.hardware.is_ascend else [],
        "mounts": mounts(job),
        "created_folders": _written_folders(job),
        "passed_variables": [
            *(["RAY_AUTH_TOKEN"] if len(compiled.layout.nodes) > 1 else []),
            *(["VIME_NODE_ADDRESS", "VIME_HEAD_ADDRESS"] if job.cluster.slurm else []),
            *(["HF_ENDPOINT"] if is_hub_used else []),
            *job.secrets,
        ],
    }


def mounts(job: Job) -> list[Mount]:
    """The job's own paths, at the same place as on the host. The spec's mounts win over them."""
    assert job.container
    listed = [_parse(text) for text in job.container.mounts]
    eval_paths = [
        path for entry in (job.eval.sets.values() if job.eval else ()) for path in as_tuple(entry.path)
    ]
    models = filter(is_folder, (job.model.path, job.model.weights, job.model.reference))
    inputs = [*models, *as_tuple(job.data.path), *eval_paths, *job.python_path]
    driver = _DRIVER_PATHS if job.hardware.is_ascend else ()
    needed = {posixpath.normpath(path): True for path in [*driver, *inputs]} | dict.fromkeys(
        _written_folders(job), False
    )
    own = [Mount(path, path, is_read_only) for path, is_read_only in needed.items()]
    return [mount for mount in own if not any(_provides(other, mount) for other in listed)] + listed


def _written_folders(job: Job) -> list[str]:
    events = job.tracking.tensorboard and job.tracking.tensorboard.path
    return [posixpath.normpath(path) for path in (job.output, events) if path]


def _parse(text: str) -> Mount:
    source, *rest = text.split(":")
    mode = rest.pop() if rest[-1:] in (["ro"], ["rw"]) else "rw"
    return Mount(source, posixpath.normpath(rest[0] if rest else source), mode == "ro")


def _provides(listed: Mount, own: Mount) -> bool:
    """A path under a mount that comes from elsewhere is a path inside the container, and not one on the host."""
    is_moved = posixpath.normpath(listed.source) != listed.target
    return own.target == listed.target or (
        is_moved and own.target.startswith(listed.target.rstrip("/") + "/")
    )
