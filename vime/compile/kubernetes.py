"""The file for Kubernetes: kubernetes.yaml, with a workload of one of three kinds, and the job's files."""

import hashlib
import json
import re
from typing import Any

import yaml

from vime.compile.containers import STOP_SECONDS
from vime.compile.templating import fill
from vime.spec.job_file import JobFile
from vime.spec.models import Job
from vime.spec.models.kubernetes import CONTAINER_NAME, Kubernetes, Volume, object_name
from vime.spec.models.values import format_size
from vime.spec.planning.environment import CONTAINER_JOB_FOLDER

POD_FILES = ("start.sh", "shared/launch.sh", "job.json", "runtime-env.json")
_TEXT_KEYS = {"args", "command", "value", "values", "labels", "annotations", "nodeSelector", "matchLabels"}

Map = dict[str, Any]


def kubernetes_files(compiled: JobFile, files: dict[str, str]) -> dict[str, str]:
    job, settings = compiled.job, compiled.job.cluster.kubernetes
    assert settings
    metadata = {"name": object_name(job.name), **({"namespace": settings.namespace} if settings.namespace else {})}
    embedded = {_key(name): _printable(files[name]) for name in POD_FILES}
    config_map = _config_map_name(job, embedded)
    template = _merged(_pod_template(job, settings, config_map), _with_text(settings.pod))
    # MindCluster's operator reads some of them, such as sp-block, from the workload and not from its pods.
    marks = {key: value for key, value in template.get("metadata", {}).items() if key in ("labels", "annotations")}
    workload = {"volcano": _volcano_job, "job": _indexed_job, "ascendjob": _ascend_job}[settings.kind]
    documents = {
        "workload": _dump(workload(metadata | marks, settings, template)),
        "config_map": _dump({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata | {"name": config_map}}),
    }
    return {"kubernetes.yaml": fill("kubernetes.yaml", compiled, **documents, embedded=embedded)}


def head_pod(job: Job) -> str:
    """Names the head's pod for kubectl."""
    name, settings = object_name(job.name), job.cluster.kubernetes
    assert settings
    pod = {
        "volcano": f"{name}-worker-0",
        "ascendjob": f"{name}-master-0",
        "job": f"--tail=-1 --selector job-name={name},batch.kubernetes.io/job-completion-index=0",
    }[settings.kind]
    return f"--namespace {settings.namespace} {pod}" if settings.namespace else pod


def _indexed_job(metadata: Map, settings: Kubernetes, template: Map) -> Map:
    spec = {
        "completionMode": "Indexed",
        "completions": settings.nodes,
        "parallelism": settings.nodes,
        # vime ends the other pods itself, with the cause. With backoffLimit, they would be deleted with their logs.
        "backoffLimitPerIndex": 0,
        "template": template,
    }
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


def _volcano_job(metadata: Map, settings: Kubernetes, template: Map) -> Map:
    spec = {
        "schedulerName": "volcano",
        **({"queue": settings.queue} if settings.queue else {}),
        "minAvailable": settings.nodes,
        "plugins": {"env": []},
        "policies": [{"event": "PodEvicted", "action": "AbortJob"}],
        "tasks": [{"name": "worker", "replicas": settings.nodes, "template": template}],
    }
    return {"apiVersion": "batch.volcano.sh/v1alpha1", "kind": "Job", "metadata": metadata, "spec": spec}


def _ascend_job(metadata: Map, settings: Kubernetes, template: Map) -> Map:
    sizes = {"Master": 1, "Worker": settings.nodes - 1}
    scheduling = {"minAvailable": settings.nodes, "queue": settings.queue or "default"}
    spec = {
        "schedulerName": "volcano",
        "runPolicy": {"cleanPodPolicy": "None", "schedulingPolicy": scheduling},
        "successPolicy": "AllWorkers",
        "replicaSpecs": {
            role: {"replicas": size, "restartPolicy": "Never", "template": template}
            for role, size in sizes.items()
            if size
        },
    }
    labelled = metadata | {"labels": {"framework": "pytorch"} | metadata.get("labels", {})}
    return {"apiVersion": "mindxdl.gitee.com/v1", "kind": "AscendJob", "metadata": labelled, "spec": spec}


def _pod_template(job: Job, settings: Kubernetes, config_map: str) -> Map:
    assert job.container
    items = [{"key": _key(name), "path": name} for name in POD_FILES]
    own_files = {"name": config_map, "items": items}
    memory = {"medium": "Memory", "sizeLimit": format_size(job.container.shm_size).removesuffix("B")}
    # By mount path: the volume's name, its source, and the mount's options.
    volumes: dict[str, tuple[str, Map, Map]] = {
        CONTAINER_JOB_FOLDER: ("job", {"configMap": own_files}, {"readOnly": True}),
        "/dev/shm": ("shm", {"emptyDir": memory}, {}),
    }
    names: dict[str, str] = {}  # a pod cannot have one claim as two volumes
    for path, volume in settings.volumes.items():
        name = names.setdefault(json.dumps(source := _source(volume)), f"volume-{len(names)}")
        options = {"subPath": volume.sub_path, "readOnly": volume.read_only}
        volumes[path] = (name, source, {key: value for key, value in options.items() if value})
    devices = {settings.resource: len(job.cluster.devices)}
    container = {
        "name": CONTAINER_NAME,
        "image": job.container.image,
        "command": ["bash", f"{CONTAINER_JOB_FOLDER}/start.sh"],
        "env": _variables(job, settings),
        **({"resources": {"requests": devices, "limits": devices}} if settings.resource else {}),
        "securityContext": _security(job),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [{"name": name, "mountPath": path, **more} for path, (name, _, more) in volumes.items()],
    }
    spec = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": STOP_SECONDS,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,  # a Service named vllm would set VLLM_PORT
        "containers": [container],
        "volumes": list({name: {"name": name, **source} for name, source, _ in volumes.values()}.values()),
    }
    return {"spec": spec}


def _variables(job: Job, settings: Kubernetes) -> list[Map]:
    """The pod's variables. The spec's `env` is in launch.sh, since Kubernetes would expand a `$(NAME)` here."""
    variables: list[Map] = [{"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}]
    for name in dict.fromkeys([*job.secrets, "RAY_AUTH_TOKEN"]) if settings.secret else ():
        reference = {"name": settings.secret, "key": name, **({} if name in job.secrets else {"optional": True})}
        variables.append({"name": name, "valueFrom": {"secretKeyRef": reference}})
    return variables


def _security(job: Job) -> Map:
    assert job.container
    ids = map(int, job.container.user.split(":")) if job.container.user else ()
    rights = {"privileged": True} if job.container.privileged else {"allowPrivilegeEscalation": False}
    return {**rights, **dict(zip(("runAsUser", "runAsGroup"), ids, strict=False))}


def _source(volume: Volume) -> Map:
    if volume.nfs:
        server, _, path = volume.nfs.partition(":/")
        return {"nfs": {"server": server, "path": f"/{path}"}}
    if volume.claim:
        return {"persistentVolumeClaim": {"claimName": volume.claim}}
    return {"hostPath": {"path": volume.host_path}}


def _with_text(value: Any, is_text: bool = False) -> Any:
    """Converts numbers and booleans to text where Kubernetes requires text, as in `args: [--from-step, 20]`."""
    if isinstance(value, dict):
        return {key: _with_text(item, is_text or key in _TEXT_KEYS) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_text(item, is_text) for item in value]
    return json.dumps(value) if is_text and not isinstance(value, str) else value


def _merged(base: Any, changes: Any, key: str = "") -> Any:
    """Merges maps, and containers by name. A variable, volume or mount replaces the one with its name or path."""
    if isinstance(base, dict) and isinstance(changes, dict):
        return base | {name: _merged(base.get(name), value, name) for name, value in changes.items()}
    items = [*base, *changes] if isinstance(base, list) and isinstance(changes, list) else []
    if not items or not all(isinstance(item, dict) and "name" in item for item in items):
        return changes
    by_identity: dict[str, Any] = {}
    for item in items:
        identity = str(item.get("mountPath", item["name"]))
        by_identity[identity] = _merged(by_identity.get(identity), item) if key == "containers" else item
    return list(by_identity.values())


def _config_map_name(job: Job, embedded: dict[str, str]) -> str:
    """Depends on the content. Under a fixed name, a new pod could mount an earlier version, and run its settings."""
    digest = hashlib.sha256(json.dumps(embedded).encode()).hexdigest()
    return f"{object_name(job.name)}-{digest[:10]}"


def _key(file: str) -> str:
    return file.rpartition("/")[2]


def _printable(text: str) -> str:
    """Escapes what a YAML block cannot hold. Only JSON strings have such characters, since the scripts escape them."""
    return re.sub("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]", lambda found: f"\\u{ord(found[0]):04x}", text)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Quotes text that kubectl, unlike PyYAML, would read as a boolean or a number, such as y and 1e3."""
        is_doubtful = re.fullmatch(r"[yYnN]|[-+.]?\d[\da-fA-FxXoO_.+-]*", text)
        return self.represent_scalar("tag:yaml.org,2002:str", text, style='"' if is_doubtful else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def _dump(document: Map) -> str:
    """Formats a document as YAML. It is copied through JSON first, so that nothing is written as an alias."""
    return yaml.dump(json.loads(json.dumps(document)), Dumper=_Dumper, sort_keys=False, width=1000)
