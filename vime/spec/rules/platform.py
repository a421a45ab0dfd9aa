"""Rules on `cluster.platform` and `cluster.kubernetes`."""

import posixpath
import re
from collections.abc import Iterator
from typing import Any

from vime.spec.job_file import JobFile
from vime.spec.models import Job
from vime.spec.models.cluster import Container
from vime.spec.models.kubernetes import CONTAINER_NAME, Kubernetes, object_name
from vime.spec.planning.environment import CONTAINER_JOB_FOLDER
from vime.spec.planning.paths import hub_cache, node_paths, path_to_mount
from vime.spec.rules.base import Problems, error, rule, warning
from vime.spec.rules.cluster import device_ids
from vime.spec.rules.placement import too_few_devices

_MAX_NAME = 63
_MAX_CONFIG_MAP, _MAX_ANNOTATIONS = 1 << 20, 1 << 18
_SCRIPTS_BYTES = 8000
_ONE_SOURCE = "give one of claim, host_path and nfs; null drops one that a base file gives"


@rule("error", after=[device_ids], runtime="bundled")
def platform_setting(job: Job) -> Problems:
    """A setting cannot be honoured where a platform or Kubernetes starts the containers.

    The platform or Kubernetes chooses the devices. On a platform, the image is set in the platform's own settings.
    Kubernetes takes an image, a numeric user, `shm_size` and `privileged` from `container`, and the rest from
    `cluster.kubernetes`.

    Fails: cluster.platform.nodes=1; container.image=vime:0.2.0-a2
    Passes: cluster.platform.nodes=1
    """
    cluster, container = job.cluster, job.container
    if cluster.is_on_platform and cluster.devices != tuple(range(len(cluster.devices))):
        yield error("cluster.devices", "the platform chooses the devices", "set cluster.devices_per_node instead")
    if cluster.platform and container:
        yield error("container", "the platform starts the container", "remove it, and give the platform the image")
    if cluster.kubernetes and not container:
        yield error("container", "a pod needs an image", "remove `container: false`")
    elif cluster.kubernetes and container:
        yield from _pod_settings(job, cluster.kubernetes, container)


def _pod_settings(job: Job, settings: Kubernetes, container: Container) -> Problems:
    for name, instead in {"mounts": "volumes", "args": "pod", "npu_smi": "volumes"}.items():
        if getattr(container, name) != Container.model_fields[name].default:
            yield error(f"container.{name}", f"container.{name} is for Docker", f"use cluster.kubernetes.{instead}")
    if container.user and not re.fullmatch(r"\d{1,9}(:\d{1,9})?", container.user, re.ASCII):
        yield error("container.user", "Kubernetes takes a user by number", 'write ids, such as "1000:1000"')
    if container.privileged and job.hardware.is_ascend and len(job.cluster.devices) < job.hardware.devices_per_node:
        message = "a privileged pod sees its whole node, and would use devices that it was not given"
        yield error("container.privileged", message, "remove it, or use all of a node's devices")
    if settings.kind == "ascendjob" and settings.nodes > 1 and not (settings.resource or "").startswith("huawei.com/"):
        yield error("cluster.kubernetes.kind", "an AscendJob gives a rank only to a pod with NPUs", "set kind: job")
    if _of_pod(settings, "spec").get("restartPolicy", "Never") != "Never":
        key = "cluster.kubernetes.pod.spec.restartPolicy"
        yield error(key, "a pod that restarts alone cannot join the job again", "remove it, and set `restarts`")
    if settings.queue and settings.kind == "job":
        yield error("cluster.kubernetes.queue", "an Indexed Job has no queue", "remove it, or set kind: volcano")
    for key in sorted(settings.pod.keys() - {"metadata", "spec"}):
        yield error(f"cluster.kubernetes.pod.{key}", f"a pod template has no {key}", "put it under pod.spec")
    for other in _listed(settings.pod.get("spec"), "containers"):
        if other.get("name") != CONTAINER_NAME and "image" not in other:
            message = f"the container {other.get('name')} has no image"
            yield error("cluster.kubernetes.pod", message, f"to change the job's own, name it {CONTAINER_NAME}")
    given = [each.get("name") for each in _in_own_container(settings, "env")]
    has_source = settings.secret or any(_in_own_container(settings, "envFrom"))
    if (unset := [name for name in job.secrets if name not in given]) and not has_source:
        yield error(
            "secrets",
            f"a pod has no launching shell to take {unset[0]} from",
            "name its Secret in cluster.kubernetes.secret",
        )


def _of_pod(settings: Kubernetes, *keys: str) -> dict[str, Any]:
    """The map at these keys of `pod`, or an empty one."""
    found = settings.pod
    for key in keys:
        found = inner if isinstance(inner := found.get(key), dict) else {}
    return found


def _listed(section: Any, key: str) -> list[dict[str, Any]]:
    items = section.get(key) if isinstance(section, dict) else None
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _in_own_container(settings: Kubernetes, key: str) -> Iterator[dict[str, Any]]:
    """What `pod` adds to a list of the job's container."""
    for container in _listed(settings.pod.get("spec"), "containers"):
        yield from _listed(container, key) if container.get("name") == CONTAINER_NAME else ()


@rule("warning", after=[platform_setting], runtime="bundled")
def accelerator_type(job: Job) -> Problems:
    """MindCluster's scheduler may leave the pods pending, since nothing names the kind of node.

    It then assumes a first-generation node, on which a pod takes 1, 2, 4 or 8 devices. Ignore this rule if your
    Volcano lacks Ascend's plugin.

    Fails: cluster.hardware=a3; cluster.kubernetes={nodes: 1, volumes: {/data: {claim: a}, /models: {claim: b}}}
    Passes: cluster.kubernetes={nodes: 1, volumes: {/data: {claim: a}, /models: {claim: b}}}
    """
    settings, count = job.cluster.kubernetes, len(job.cluster.devices)
    if not settings or settings.kind == "job" or not job.hardware.is_ascend or count in (1, 2, 4, 8):
        return
    named = {*_of_pod(settings, "spec", "nodeSelector"), *_of_pod(settings, "metadata", "annotations")}
    if not named & {"accelerator-type", "sp-block", "huawei.com/schedule_policy"}:
        label = "module-a3-16" if job.cluster.hardware == "a3" else f"module-910b-{16 if count > 8 else 8}"
        hint = f"set pod.spec.nodeSelector.accelerator-type to your nodes' label, such as {label}"
        yield warning("cluster.kubernetes", f"a pod asks for {count} devices, and names no kind of node", hint)


@rule("error", after=[platform_setting], runtime="bundled")
def kubernetes_name(job: Job) -> Problems:
    """The job's name does not suit Kubernetes.

    The name becomes a pod's host name, which has at most 63 characters. Its dots become hyphens, and the pod's number
    is added. An AscendJob's name is also a Service's, and so must start with a letter.

    Fails: name=job-; cluster.kubernetes={nodes: 1, volumes: {/data: {claim: a}, /models: {claim: b}}}
    Passes: name=job.1; cluster.kubernetes={nodes: 1, volumes: {/data: {claim: a}, /models: {claim: b}}}
    """
    if not (settings := job.cluster.kubernetes):
        return
    name = object_name(job.name)
    room = _MAX_NAME - len(f"{'' if settings.kind == 'job' else '-worker'}-{settings.nodes - 1}")
    if len(name) > room:
        yield error("name", f"the name has {len(name)} characters, and Kubernetes takes {room}", "shorten it")
    elif name.endswith("-"):
        yield error("name", "Kubernetes takes no name that ends in a dot or a hyphen", "remove that")
    elif settings.kind == "ascendjob" and name[0].isdigit():
        yield error("name", "an AscendJob's name must start with a letter", "put one before it")


@rule("error", "warning", after=[platform_setting], runtime="bundled")
def missing_volume(job: Job) -> Problems:
    """One of the job's paths is not on a volume, or a volume cannot be mounted.

    A pod sees only its image and its volumes, and what it writes elsewhere is lost with it. So the output must be on a
    volume. For an input it is a warning, since the image may have it. For a hub id, the cache that HF_HOME or
    HF_HUB_CACHE names in `env` is an input too: if no volume has it, each new pod downloads the model again.

    Fails: cluster.kubernetes={nodes: 1, volumes: {/models: {claim: b}}}
    Passes: cluster.kubernetes={nodes: 1, volumes: {/data: {claim: a}, /models: {claim: b}}}
    """
    if not (settings := job.cluster.kubernetes):
        return
    key, read_only = "cluster.kubernetes.volumes", dict[str, bool]()
    for path, volume in settings.volumes.items():
        normal = posixpath.normpath(path)
        if sum(map(bool, (volume.claim, volume.host_path, volume.nfs))) != 1:
            yield error(f"{key}.{path}", f"the volume at {path} needs one source", _ONE_SOURCE)
        elif not path.startswith("/") or ":" in path or normal in ("/", "/dev/shm", CONTAINER_JOB_FOLDER, *read_only):
            yield error(f"{key}.{path}", f"no volume can be mounted at {path}", "give a new absolute path")
        read_only[normal] = volume.read_only
    for added in _in_own_container(settings, "volumeMounts"):
        read_only[posixpath.normpath(str(added.get("mountPath")))] = bool(added.get("readOnly"))
    paths = list(node_paths(job))
    if cache := hub_cache(job):
        paths.append(([f"env.{cache[0]}"], cache[1]))
    for keys, path in paths:
        if not path.startswith("/") or keys == ["cluster.cann_path"]:
            continue
        whole = posixpath.normpath(job.output if keys == ["output_root"] else path_to_mount(path))
        mount = max((each for each in read_only if f"{whole}/".startswith(f"{each}/")), key=len, default="")
        is_written = keys[0] in ("output_root", "tracking.tensorboard.path")
        if not mount:
            example = f"{{/{whole.split('/')[1] or 'data'}: {{claim: NAME}}}}"
            hint = f"add one to {key}, such as {example}"
            yield (error if is_written else warning)(keys, f"no volume has {path}", hint)
        elif is_written and read_only[mount]:
            yield error(keys, f"{path} is on the read-only volume at {mount}", "put it on another volume")


@rule("error", "warning", after=[platform_setting, too_few_devices], runtime="bundled")
def manifest_size(job: Job) -> Problems:
    """The job's files are too large for Kubernetes.

    kubernetes.yaml has them in a ConfigMap, which holds 1 MiB. A plain `kubectl apply` copies that into an annotation,
    which holds 256 KiB. They grow with the number of devices.

    Fails: cluster.kubernetes={nodes: 1024, volumes: {/data: {claim: a}, /models: {claim: b}}}
    Passes: cluster.kubernetes={nodes: 1, volumes: {/data: {claim: a}, /models: {claim: b}}}
    """
    if not job.cluster.kubernetes:
        return
    # launch.sh has `env` once more.
    size = len(JobFile.of(job).to_json().encode()) + len(str(job.env).encode()) + _SCRIPTS_BYTES
    key, message = "cluster.kubernetes.nodes", f"the job's files take about {size >> 10:,} KiB"
    if size > _MAX_CONFIG_MAP:
        yield error(key, f"{message}, and a ConfigMap holds 1,024", "use cluster.platform, with the folder on a volume")
    elif size * 1.2 > _MAX_ANNOTATIONS:  # escaped once more
        yield warning(key, f"{message}, too much for a plain apply", "use `kubectl apply --server-side`")
