"""On two hosts, the nodes share the verification of a checkpoint."""

import pytest

from tests.jobs.test_two_hosts import cluster  # noqa: F401
from tests.support.jobs import assert_same_learning
from vime.runtime.output.checkpoints.manifest import Manifest

pytestmark = [pytest.mark.heavy, pytest.mark.slow]


def test_a_file_that_the_second_node_finds_damaged_sends_the_job_back_a_checkpoint(cluster, unbroken):  # noqa: F811
    two = cluster({"train.steps": 4})
    two.start("a", "b")
    two.assert_succeeds()
    folder = two.job.output / "checkpoints/step-4"
    name = list(Manifest.read(folder).files)[1]  # the nodes take the files in turn
    content = bytearray((folder / name).read_bytes())
    content[len(content) // 2] ^= 1
    (folder / name).write_bytes(content)

    two.job.compile({"train.steps": 6})
    two.start("a", "b")
    two.assert_succeeds()
    assert f"the checkpoint step-4 is damaged ({name} is not as it was saved)" in two.scripts["a"].text
    assert "resuming from step 2" in two.scripts["a"].text
    assert (folder.with_name("damaged-step-4") / name).read_bytes() == content
    assert_same_learning(two.job.metrics, unbroken.job.metrics)
