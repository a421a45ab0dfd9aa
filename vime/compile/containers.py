"""What the Docker scripts mount and pass, for each node."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from vime.spec.backends.upstream import without_row_slice
from vime.spec.job_file import JobFile
from vime.spec.models import Job
from vime.spec.models.inputs import is_folder
from vime.spec.planning import environment
from vime.spec.planning.layout import NodeLayout
from vime.spec.planning.paths import (
    HUB_CACHE_VARIABLES,
    ModelNeed,
    data_paths,
    imports_policy_loss,
    is_pattern,
    models_by_node,
    path_to_mount,
)

# Inside the container.
HUB_CACHE = "/opt/vime-hub"
REPORT_FOLDER = "/opt/vime-report"

# After SIGTERM, an update is finished and saved. The supervisor itself gives up on a job that makes no progress.
STOP_SECONDS = 3600

_DRIVER_DEVICES = ("/dev/davinci_manager", "/dev/devmm_svm", "/dev/hisi_hdc")
_DRIVER_PATHS = ("/usr/local/Ascend/driver", "/usr/local/dcmi", "/etc/ascend_install.info")
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")


class Mount(NamedTuple):
    mode: str  # ro or rw
    source: str
    target: str

    @classmethod
    def parse(cls, text: str) -> "Mount":
        source, *rest = text.split(":")
        mode = rest.pop() if rest[-1:] in (["ro"], ["rw"]) else "rw"
        return cls(mode, posixpath.normpath(source), posixpath.normpath(rest[0] if rest else source))

    def provides(self, path: str) -> bool:
        """Whether this mount supplies a path. Below a remapped mount, a path is the container's and not the host's."""
        return path == self.target or (self.source != self.target and path.startswith(f"{self.target}/"))

    def on_host(self, path: str) -> str:
        return self.source + path.removeprefix(self.target)


def docker_context(compiled: JobFile) -> dict[str, Any]:
    job, container, nodes = compiled.job, compiled.job.container, compiled.layout.nodes
    assert container
    listed, models = [Mount.parse(text) for text in container.mounts], models_by_node(compiled)
    is_hub_used = any(not is_folder(need.path) for needs in models.values() for need in needs)
    hub_caches = [job.env[name] for name in HUB_CACHE_VARIABLES if name in job.env and is_hub_used]
    users: dict[str, dict[Any, list[str]]] = {}  # by the kind of path and the path, the nodes that need it
    for node in nodes:
        for kind, paths in _paths_of(compiled, node, models[node.name], listed, hub_caches).items():
            by_path = users.setdefault(kind, defaultdict(list))
            for path in paths:
                by_path[path].append(node.name)
    guarded = {kind: [(path, _guard(names, len(nodes))) for path, names in users[kind].items()] for kind in users}
    last_devices = {node.devices[-1] for node in nodes}
    return guarded | {
        "container": container,
        "is_own_image": container.image == job.hardware.own_image,
        "job_folder": environment.CONTAINER_JOB_FOLDER,
        "hub_cache": HUB_CACHE if is_hub_used and not hub_caches else None,
        "last_device": last_devices.pop() if len(last_devices) == 1 else '"${VIME_NODE_DEVICES##*,}"',
        "driver_devices": _DRIVER_DEVICES,
        "driver_paths": _not_supplied(_DRIVER_PATHS, listed),
        "report_folder": REPORT_FOLDER,
        "stop_seconds": STOP_SECONDS,
        "listed_mounts": listed,
        "passed_variables": dict.fromkeys(_passed_variables(compiled, is_hub_used)),
    }


def _paths_of(
    compiled: JobFile, node: NodeLayout, models: list[ModelNeed], listed: list[Mount], hub_caches: list[str]
) -> dict[str, list[Any]]:
    job, caches = compiled.job, list(filter(posixpath.isabs, hub_caches))
    # Upstream reads the data and writes events in actors, which Ray may put on any node.
    may_drive = node is compiled.layout.head or job.runtime == "upstream"
    folders = list(dict.fromkeys(posixpath.normpath(need.path) for need in models if is_folder(need.path)))
    events = job.tracking.tensorboard and job.tracking.tensorboard.path
    written = _not_supplied([job.output, *([events] if events and may_drive else []), *caches], listed)
    modules = job.python_path if imports_policy_loss(compiled, node.name) else ()
    inputs, patterns = _driver_inputs(job)
    read = _not_supplied([*folders, *(inputs if may_drive else modules)], listed)
    searched = patterns.items() if may_drive else ()
    return {
        "read_paths": [path for path in read if path not in written],
        "patterns": [pair for pair in searched if pair[1] not in written and _not_supplied(pair[1:], listed)],
        "written_folders": written,
        # Mounted where they are present: a rehearsal has a stand-in for each, and runs on a worker too.
        "rehearsal_paths": _not_supplied([*folders, *inputs, *patterns.values(), *caches], listed),
        "model_folders": [(_on_host(folder, listed), folder) for folder in folders],
    }


def _guard(names: list[str], num_nodes: int) -> str:
    """Returns the bash prefix that limits a command to these nodes."""
    return "" if len(names) == num_nodes else f"[[ $VIME_NODE != @({'|'.join(names)}) ]] || "


def _not_supplied(paths: Iterable[str], listed: list[Mount]) -> list[str]:
    """The paths that `container.mounts` does not supply. They are mounted at the same place as on the host."""
    normal = dict.fromkeys(map(posixpath.normpath, paths))
    return [path for path in normal if not any(mount.provides(path) for mount in listed)]


def _driver_inputs(job: Job) -> tuple[list[str], dict[str, str]]:
    """The plain paths, and the data's glob patterns, each with the folder that has all its matches."""
    data = [path for _, path in data_paths(job)]
    others = [*job.python_path, *filter(None, [job.model.chat_template])]
    if job.runtime == "upstream":
        return [*map(without_row_slice, data), *others], {}
    patterns = {path: posixpath.normpath(path_to_mount(path)) for path in data if is_pattern(path)}
    return [*(path for path in data if path not in patterns), *others], patterns


def _on_host(path: str, listed: list[Mount]) -> str:
    providers = [mount for mount in listed if mount.provides(path)]
    return max(providers, key=lambda mount: len(mount.target)).on_host(path) if providers else path


def _passed_variables(compiled: JobFile, is_hub_used: bool) -> list[str]:
    job = compiled.job
    return [
        *job.secrets,
        *(["RAY_AUTH_TOKEN"] if len(compiled.layout.nodes) > 1 else []),
        *(["VIME_NODE_ADDRESS", "VIME_HEAD_ADDRESS"] if job.cluster.slurm else []),
        *(["HF_ENDPOINT", "HF_HUB_OFFLINE"] if is_hub_used else []),
        "VIME_DOCTOR_IGNORE",
        *_PROXY_VARIABLES,
    ]
