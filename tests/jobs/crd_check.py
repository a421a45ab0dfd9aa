"""The custom kinds against their makers' definitions: `make test-crds`. No controller runs."""

import os
from pathlib import Path

import pytest

from tests.support.kubernetes import Kubernetes
from tests.support.lint import DENSE
from tests.support.specs import make_job
from vime.compile.render import render

DEFINITIONS = {
    "volcano": ("VOLCANO", "config/crd/volcano/bases/batch.volcano.sh_jobs.yaml"),
    "ascendjob": ("MINDCLUSTER", "component/ascend-operator/build/ascend-operator.yaml"),
}


@pytest.fixture(scope="module")
def kubernetes():
    with Kubernetes() as cluster:
        for variable, path in DEFINITIONS.values():
            documents = Path(os.environ[variable], path).read_text().split("\n---\n")
            [definition] = [text for text in documents if "kind: CustomResourceDefinition" in text]
            cluster.kubectl("apply", "--server-side", "--filename", "-", stdin=definition)
        cluster.kubectl("wait", "--for", "condition=Established", "crd", "--all")
        yield cluster


@pytest.mark.parametrize("nodes", [1, 4])
@pytest.mark.parametrize("kind", DEFINITIONS)
def test_a_manifest_passes_a_server_side_dry_run(kubernetes, kind, nodes):
    settings = {"nodes": nodes, "kind": kind, "queue": "research", "secret": "keys"}
    settings["volumes"] = {"/models": {"claim": "a"}, "/data": {"nfs": "files:/data"}}
    manifest = render(make_job({"cluster.kubernetes": settings}, DENSE))["kubernetes.yaml"]
    dry_run = ["apply", "--dry-run=server", "--validate=strict", "--filename", "-"]
    assert kubernetes.kubectl(*dry_run, stdin=manifest).count("created (server dry run)") == 2
    with pytest.raises(AssertionError, match="unknown field"):
        kubernetes.kubectl(*dry_run, stdin=manifest.replace("minAvailable", "minAvailble"))
