import contextlib
from types import SimpleNamespace

import pytest

from tests.support.hosts import Hosts
from tests.support.jobs import Workspace

# Text that a shell, JSON, YAML or Ray would each like to act on.
AWKWARD = "a b 'c' \"d\" $(touch ran) ${HOME} `touch ran` \\n\n中文 “e” *"
SECRET = "a-value-that-is-never-written"


@pytest.fixture
def workspace(tmp_path):
    """Makes workspaces, and ends whatever they leave running."""
    with contextlib.ExitStack() as stack:

        def make(changes=None, **options):
            folder = tmp_path / f"job-{len(list(tmp_path.iterdir()))}"
            folder.mkdir()
            return stack.enter_context(Workspace(folder, changes, **options))

        yield make


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """One whole run of six steps, under strace, with awkward text in its paths and env. Others must equal it."""
    changes = {
        "train.steps": 6,
        "checkpoint": {"every": 2, "keep": 2},
        "cluster.dashboard": True,
        "reward": {"function": "hooks.score_and_record_environment"},
        "env.AWKWARD": AWKWARD,
        "env.AS_TYPED": "010",
        "secrets": ["A_SECRET"],
    }
    with (
        Workspace(tmp_path_factory.mktemp("unbroken"), changes, inputs=AWKWARD) as job,
        Hosts(["a"]) as hosts,
    ):
        trace = job.folder / "trace"
        strace = [
            "strace",
            "-f",
            "--seccomp-bpf",
            "-qq",
            "-s",
            "4096",
            "-e",
            "trace=connect,execve",
            "-o",
            trace,
        ]
        script = job.start(wrapper=[*hosts.wrapper("a"), *strace], env={"A_SECRET": SECRET}).assert_succeeds()
        left = job.processes()
    return SimpleNamespace(
        job=job,
        script=script,
        left=left,
        trace=trace.read_text(errors="replace"),
        awkward=AWKWARD,
        secret=SECRET,
    )
