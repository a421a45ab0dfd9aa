"""The settings that a node's supervisor reads from a compiled job, without the spec's models."""

import hashlib
import json
from pathlib import Path
from typing import Any, Self

from ..system.environment import JOB_FILE, RUNTIME_ENV_FILE, TRAIN_FILE
from ..system.errors import JobError

RESUME_HINT = "start the job again on every node, and it resumes from its newest checkpoint"


class NodeConfig:
    def __init__(self, files: dict[str, bytes], node: str | None = None) -> None:
        """`files` are the compiled files by name. `node` defaults to the head."""
        self.files, self.digest = files, hashlib.sha256(b"".join(files.values())).hexdigest()[:12]
        compiled = json.loads(files[JOB_FILE])
        self.job: dict[str, Any] = compiled["job"]
        self.ports: dict[str, Any] = compiled["layout"]["ports"]
        self.engines: list[dict[str, Any]] = compiled["layout"]["engines"]
        self.addresses: dict[str, str | None] = {n["name"]: n.get("address") for n in compiled["layout"]["nodes"]}
        self.head, *self.workers = self.addresses
        self.node = node or self.head
        self.output = Path(self.job["output_root"], self.job["name"]).absolute()
        self.join_timeout: int = self.job["cluster"]["join_timeout"]
        self.platform = next((key for key in ("platform", "kubernetes") if key in self.job["cluster"]), None)
        self.restarts: int = self.job["restarts"]
        if self.node not in self.addresses:
            raise JobError(f"the job has no node {node}, only {', '.join(self.addresses)}")

    @classmethod
    def read(cls, job_file: Path, node: str | None = None) -> Self:
        """Reads the files once, so that compiling again does not disturb a running job."""
        try:
            content = job_file.read_bytes()
            others = [RUNTIME_ENV_FILE, *[TRAIN_FILE] * (json.loads(content)["job"]["runtime"] == "upstream")]
            return cls({JOB_FILE: content} | {name: job_file.with_name(name).read_bytes() for name in others}, node)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise JobError(f"cannot read the compiled job {job_file} ({error}); compile the spec again") from None

    def describe_lost_node(self, cause: str, num_restarts: int) -> str:
        """The message for a node that is gone. With no restart left the job ends, so it then includes the fix."""
        if num_restarts < self.restarts:
            return cause
        return f"{cause}; {RESUME_HINT}. To let a node rejoin, {'raise' if self.restarts else 'set'} `restarts`"

    def listening_ports(self) -> dict[str, int]:
        """The single ports that Ray and the runtime will open on this node, by purpose."""
        names = ["node_manager", "object_manager", "agent_http", "agent_grpc", "runtime_env_agent", "node_metrics"]
        if self.node == self.head:
            names += ["ray", "ray_client", "autoscaler_metrics", "trainer", "weight_sync"]
            names += ["dashboard", "dashboard_metrics"] if self.job["cluster"]["dashboard"] else []
        served = [engine for engine in self.engines if engine["node"] == self.node]
        if any("other_parts" in engine for engine in served):
            names += [name for name in ("engine_rendezvous", "engine_handshake") if name in self.ports]
        return {name: self.ports[name] for name in names} | {f"engine {e['index']}": e["port"] for e in served}
