"""A job on the two hosts of hosts.py, and what its scripts must do after a fault."""

import json
import re
import time

from tests.support.jobs import ROWS, assert_same_learning
from vime.runtime.output.checkpoints.manifest import Manifest
from vime.runtime.output.checkpoints.store import saved_checkpoints
from vime.runtime.output.journal import SAMPLES_KEPT
from vime.runtime.output.paths import Output

TOKEN = "f00d" * 16
ROWS_IN_ORDER = [json.loads(line)["prompt"] for line in ROWS.splitlines()]


class Cluster:
    """A job on hosts a and b. The first is the head."""

    def __init__(self, job, hosts):
        self.job, self.hosts, self.scripts = job, hosts, {}
        self.fault_at = time.monotonic()

    def start(self, *names, token=TOKEN, wrapper=()):
        for name in names:
            words = [*self.hosts.wrapper(name), *wrapper]
            self.scripts[name] = self.job.start(node=name, wrapper=words, env={"RAY_AUTH_TOKEN": token})
        self.fault_at = time.monotonic()

    @property
    def has_overlap(self):
        return "train.overlap" in self.job.keys

    def hold_after(self, step):
        """With overlap, only the next step's first row waits. Later rows are generated, and a fault loses them."""
        if not self.has_overlap:
            return self.job.hold_after(step)
        (hold := self.job.folder / f"hold-{ROWS_IN_ORDER[2 * step].removesuffix('=?')}").touch()
        return hold

    def run_until(self, step, **options):
        self.hold = self.hold_after(step)
        self.start("b", "a", **options)
        self.job.wait_for_step(step, *self.scripts.values())
        self.fault_at = time.monotonic()
        return self.hold

    def assert_succeeds(self):
        for script in self.scripts.values():
            script.assert_succeeds()
        assert self.job.processes() == []

    def assert_finishes(self, unbroken):
        """With overlap, the numbers may differ from an unbroken run's, but each row is trained on once."""
        self.assert_succeeds()
        if not self.has_overlap:
            assert_same_learning(self.job.metrics, unbroken.job.metrics)
            return
        assert [line["step"] for line in self.job.metrics] == list(range(1, 10))
        assert 0 < max(line["staleness"] for line in self.job.metrics) <= 2
        files = [(self.job.output / f"samples/step-{step}.jsonl").read_text() for step in range(1, 10)]
        prompts = [json.loads(line)["prompt"] for text in files for line in text.splitlines()[::SAMPLES_KEPT]]
        assert prompts == [f"u:{row}\na:" for row in ROWS_IN_ORDER]

    def assert_resumes(self, unbroken):
        self.assert_checkpoint_is_whole(2)
        self.hold.unlink(missing_ok=True)
        self.start("b", "a")
        self.assert_finishes(unbroken)
        assert "resuming from step 2" in self.scripts["a"].text

    def assert_fails(self, status, **last_lines):
        for name, pattern in last_lines.items():
            script = self.scripts[name]
            assert script.wait() == 1
            assert re.search(pattern, script.last_lines), script.text
            assert "Traceback" not in script.text.removesuffix(script.last_lines)
        print(f"every node had exited after {time.monotonic() - self.fault_at:.1f} s")  # for docs/operations.md
        assert self.job.processes() == []
        if status:
            assert re.search(status, self.job.vime("status", self.job.output).stdout)

    def assert_both_say(self, pattern):
        self.assert_fails(pattern, a=pattern, b=pattern)

    def assert_checkpoint_is_whole(self, step):
        newest = saved_checkpoints(Output(self.job.output))[0]
        assert newest.name == f"step-{step}"
        Manifest.read(newest).verify(newest)


def listed_ports(readme):
    spans = re.findall(r"^\| (?:`.*default )?(\d+)(?:-(\d+))? \| (?:head|all) \|", readme, re.MULTILINE)
    return [range(int(first), int(last or first) + 1) for first, last in spans]
