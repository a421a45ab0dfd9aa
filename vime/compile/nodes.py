"""The files for each node: launch.sh, stop.sh, docker.sh and rehearse.sh, and Ray's runtime-env.json."""

import json
import posixpath
from collections.abc import Iterable
from typing import Any, NamedTuple

from vime.compile.templating import fill
from vime.spec.backends.upstream import without_row_slice
from vime.spec.job_file import JobFile
from vime.spec.models import Job
from vime.spec.models.inputs import is_folder
from vime.spec.planning import environment
from vime.spec.planning.layout import NodeLayout, node_resource
from vime.spec.planning.paths import ModelNeed, data_paths, imports_policy_loss, models_by_node, path_to_mount

# Inside the container.
HUB_CACHE = "/opt/vime-hub"
REPORT_FOLDER = "/opt/vime-report"

_DRIVER_DEVICES = ("/dev/davinci_manager", "/dev/devmm_svm", "/dev/hisi_hdc")
_DRIVER_PATHS = ("/usr/local/Ascend/driver", "/usr/local/dcmi", "/etc/ascend_install.info")
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
_HUB_CACHE_VARIABLES = ("HF_HUB_CACHE", "HF_HOME")


def node_files(compiled: JobFile) -> dict[str, str]:
    job, models = compiled.job, models_by_node(compiled)
    optional = {"docker.sh": job.container, "rehearse.sh": job.runtime != "upstream"}
    scripts = ["launch.sh", "stop.sh", *filter(optional.get, optional)]
    files = {"runtime-env.json": json.dumps(_runtime_env(compiled), indent=2, ensure_ascii=False) + "\n"}
    for node in compiled.layout.nodes:
        context = {"node": node, "is_head": node is compiled.layout.head, **_launch_context(compiled, node)}
        context |= docker_context(compiled, node, models[node.name]) if job.container else {}
        files |= {f"nodes/{node.name}/{script}": fill(script, compiled, **context) for script in scripts}
    return files


def _launch_context(compiled: JobFile, node: NodeLayout) -> dict[str, Any]:
    job = compiled.job
    variables = [*environment.shared_variables(job, compiled.layout.ports), *environment.node_variables(job, node)]
    resources = {job.hardware.resource: len(node.devices), node_resource(node.name): 1}
    return {
        "variables": [v for v in variables if v.name not in job.env and v.name not in job.secrets],
        "address_variables": environment.address_variables(job),
        "interface_variables": environment.interface_variables(job),
        "cleared_variables": environment.CLEARED_VARIABLES,
        "interface": node.interface or ("lo" if (node.address or "").startswith("127.") else None),
        "resources": json.dumps(resources),
        # Upstream's actors ask for a CPU with each device, and its managers for a few more.
        "num_cpus": len(node.devices) + 4 if job.runtime == "upstream" else 0,
        "supervisor": 'python3 "$job_dir/supervise.py"' if job.runtime == "upstream" else "vime supervisor",
    }


def _runtime_env(compiled: JobFile) -> dict[str, Any]:
    """Builds Ray's runtime environment. Ray expands `$X` in it, so values with a `$` are left to launch.sh."""
    job, ports = compiled.job, compiled.layout.ports
    shared = {v.name: v.value for v in environment.shared_variables(job, ports) if v.name not in job.secrets}
    literal = {name: value for name, value in (shared | job.env).items() if "$" not in value}
    # Ray itself runs with a private home, and the job gets the user's back.
    return {"env_vars": literal | {"HOME": "${VIME_USER_HOME}"}}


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


def docker_context(compiled: JobFile, node: NodeLayout, models: list[ModelNeed]) -> dict[str, Any]:
    job, container = compiled.job, compiled.job.container
    # Upstream reads the data and writes events in actors, which Ray may put on any node.
    may_drive = node is compiled.layout.head or job.runtime == "upstream"
    assert container
    listed = [Mount.parse(text) for text in container.mounts]

    def own(paths: Iterable[str]) -> list[str]:
        """The paths that `container.mounts` does not supply. They are mounted at the same place as on the host."""
        normal = dict.fromkeys(map(posixpath.normpath, paths))
        return [path for path in normal if not any(mount.provides(path) for mount in listed)]

    folders = [posixpath.normpath(need.path) for need in models if is_folder(need.path)]
    is_hub_used = len(folders) < len(models)
    hub_caches = [job.env[name] for name in _HUB_CACHE_VARIABLES if name in job.env and is_hub_used]
    events = job.tracking.tensorboard and job.tracking.tensorboard.path
    written = own([job.output, *([events] if events and may_drive else []), *filter(posixpath.isabs, hub_caches)])
    modules = job.python_path if imports_policy_loss(compiled, node.name) else ()
    read = own([*folders, *(_driver_inputs(job) if may_drive else modules)])
    return {
        "container": container,
        "container_name": f"vime-{job.name}-{node.name}-{job.cluster.ports.base}",
        "is_own_image": container.image == job.hardware.own_image,
        "job_folder": environment.CONTAINER_JOB_FOLDER,
        "hub_cache": HUB_CACHE if is_hub_used and not hub_caches else None,
        "devices": _devices(node, container.privileged) if job.hardware.is_ascend else [],
        "driver_paths": own(_DRIVER_PATHS),
        "read_paths": [path for path in read if path not in written],
        "written_folders": written,
        # Mounted where they are present: a rehearsal has a stand-in for each, and runs on a worker too.
        "rehearsal_paths": own([*folders, *_driver_inputs(job), *filter(posixpath.isabs, hub_caches)]),
        "report_folder": REPORT_FOLDER,
        "listed_mounts": listed,
        "model_folders": [(_on_host(folder, listed), folder) for folder in folders],
        "passed_variables": dict.fromkeys(_passed_variables(compiled, is_hub_used)),
    }


def _driver_inputs(job: Job) -> list[str]:
    files = [(without_row_slice if job.runtime == "upstream" else path_to_mount)(path) for _, path in data_paths(job)]
    return [*files, *job.python_path, *filter(None, [job.model.chat_template])]


def _devices(node: NodeLayout, is_privileged: bool) -> list[str]:
    """Lists the device files to pass. CANN numbers visible devices from 0, so lower ids than the job's are needed."""
    npus = [] if is_privileged else [f"/dev/davinci{device}" for device in range(node.devices[-1] + 1)]
    return [*npus, *_DRIVER_DEVICES]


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
