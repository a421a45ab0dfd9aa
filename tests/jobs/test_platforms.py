"""start.sh on two hosts, with the variables that each platform sets."""

import pytest

from tests.support.hosts import ADDRESSES, Hosts
from tests.support.jobs import ENVIRONMENT, Script, assert_same_learning

pytestmark = pytest.mark.heavy

HOSTS = ",".join(ADDRESSES.values())
PLATFORMS = {
    "modelarts": lambda rank, address: (
        {"VC_TASK_INDEX": rank, "VC_WORKER_HOSTS": HOSTS, "MA_NUM_HOSTS": "2", "MA_CURRENT_IP": address}
    ),
    "volcano": lambda rank, _: {"VC_TASK_INDEX": rank, "VC_WORKER_HOSTS": HOSTS, "VC_WORKER_NUM": "2"},
    # MASTER_ADDR is a Service's address, which no node has.
    "ascendjob": lambda rank, _: (
        {"RANK": rank, "MASTER_ADDR": "10.77.0.99", "MASTER_PORT": "2222", "WORLD_SIZE": "16", "LOCAL_RANK": "0"}
    ),
    "indexed job": lambda rank, address: {"JOB_COMPLETION_INDEX": rank, "POD_IP": address},
}


@pytest.mark.parametrize(
    "platform", [pytest.param(name, marks=[pytest.mark.slow] * (name != "modelarts")) for name in PLATFORMS]
)
def test_one_command_on_every_node_learns_as_one_host_does(workspace, unbroken, platform):
    job = workspace({"cluster.platform.nodes": 2, "cluster.devices_per_node": 1, "train.steps": 2})
    with Hosts() as hosts:
        hosts.run("a", "ip address add 172.30.0.1/24 dev lo")  # a second network, which b cannot reach
        scripts = [
            Script(
                [*hosts.wrapper(name), "bash", job.folder / "generated/tiny/start.sh"],
                job.folder,
                ENVIRONMENT | PLATFORMS[platform](str(rank), address),
            )
            for rank, (name, address) in enumerate(ADDRESSES.items())
        ]
        for script in scripts:
            script.assert_succeeds()
        assert job.processes() == []
    assert_same_learning(job.metrics, unbroken.job.metrics[:2])
    assert not (job.output / ".head").exists()
