"""The `cluster.kubernetes` section."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from vime.spec.models.base import Section, derived, key, matching, required
from vime.spec.models.values import ANY_CASE, MAX_NODES, Arguments, NonEmptyText

CONTAINER_NAME = "ascend"  # AscendJob takes no other
NPU_RESOURCE = "huawei.com/Ascend910"

_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
Label = Annotated[str, matching(_LABEL, "up to 63 lower-case letters, digits and inner hyphens")]
ObjectName = Annotated[
    str, matching(rf"(?=.{{1,253}}$){_LABEL}(\.{_LABEL})*", "lower-case letters, digits, and inner hyphens and dots")
]
AbsolutePath = Annotated[str, matching(r"/[^\0:]*", "a path that starts with / and has no colon")]


def object_name(job_name: str) -> str:
    """The job's name in Kubernetes. It becomes part of a pod's host name, which cannot have a dot."""
    return job_name.replace(".", "-")


def _as_export(value: Any) -> Any:
    is_map = isinstance(value, dict) and set(value) == {"server", "path"}
    return f"{value['server']}:{value['path']}" if is_map else value


class Volume(Section):
    claim: ObjectName | None = key(None, "A PersistentVolumeClaim's name.")
    host_path: AbsolutePath | None = key(None, "A path on each host.")
    nfs: Annotated[str, matching(r"[^\s/]+:/[^\0]*", "SERVER:/PATH"), BeforeValidator(_as_export)] | None = key(
        None, "An NFS export, as SERVER:/PATH."
    )
    sub_path: Annotated[str, matching(r"(?!/|(.*/)?\.\.(/|$))[^\0]+", "a relative path without ..")] | None = key(
        None, "Mount only this folder of the volume."
    )
    read_only: bool = key(False, "Mount it read-only.")


class Kubernetes(Section):
    nodes: int = required("How many pods to run. Each takes one node's devices.", ge=1, le=MAX_NODES)
    kind: Annotated[Literal["volcano", "job", "ascendjob"], ANY_CASE] = key(
        "volcano", "volcano is a Volcano Job, job is an Indexed Job, and ascendjob is MindCluster's AscendJob."
    )
    resource: Annotated[str, matching(r"[a-z0-9.-]+/\w[\w.-]*", f"a name such as {NPU_RESOURCE}")] | None = derived(
        f"The devices' resource. Default: {NPU_RESOURCE}; none on cpu."
    )
    volumes: dict[NonEmptyText, Volume] = key({}, "What to mount, by its path in the pod: claim, host_path or nfs.")
    secret: ObjectName | None = key(
        None, "The Secret that has the variables listed under `secrets`, and optionally RAY_AUTH_TOKEN."
    )
    namespace: Label | None = key(None, "The namespace. Default: that of kubectl's context.")
    queue: ObjectName | None = key(None, "Volcano's queue.")
    pod: Arguments = key({}, "Merged into the pod template, under `metadata` and `spec`.")
