"""docker.sh and stop.sh under a real engine, with a few lines of bash in place of vime."""

import contextlib
import os
import pty
import resource
import signal
import subprocess

import pytest

from tests.containers.engine import BORROWED, IMAGE
from tests.support.jobs import Script, wait_for
from tests.support.specs import make_job
from vime import __version__
from vime.compile.folder import Folder
from vime.compile.render import render

pytestmark = pytest.mark.heavy

AWKWARD = "a, b 'c' \"d\" $(touch ran) `touch ran` & \\n\n中文 *"
# Like the supervisor, it says when it is past refusing, and tells the signals apart.
RUNS = """
trap 'echo "vime: saving" >&2; sleep 1; echo saved >"$OUTPUT/saved"; exit 15' TERM HUP
trap 'exit 2' INT
echo "vime: starting Ray on local" >&2
while sleep 0.05; do :; done
"""


class Job:
    def __init__(self, engine, folder, vime, changes=None, node="local"):
        self.engine, self.folder, self.node = engine, folder, node
        self.inputs, self.output = folder / AWKWARD, folder / f"{AWKWARD} runs" / "tiny"
        for path in (self.inputs / "model", folder / "stand-ins"):
            path.mkdir(parents=True, exist_ok=True)
        (self.inputs / "rows.jsonl").write_text("rows\n")
        (folder / "stand-ins/vime").write_text(f"#!/bin/bash\n{vime}\n")
        (folder / "stand-ins/vime").chmod(0o755)
        self.keys = {
            "container": {"image": IMAGE, "mounts": [*BORROWED, f"{folder}/stand-ins:/stand-ins:ro"]},
            "model.path": self.inputs / "model",
            "data.path": self.inputs / "rows.jsonl",
            "output_root": self.output.parent,
            "env": {"INPUTS": str(self.inputs), "OUTPUT": str(self.output)},
        }
        self.compile(changes)

    def compile(self, changes=None):
        self.keys |= changes or {}
        Folder(self.inputs / "job", render(make_job(self.keys))).write()

    def start(self, *flags, script="docker.sh", env=None, stream=None, wrapper=()):
        command = [*wrapper, *self.engine.as_user(self.folder), self.inputs / "job/nodes" / self.node / script, *flags]
        return Script(command, self.folder, self.engine.env | (env or {}), stream)

    def start_running(self, **options):
        script = self.start(**options)
        wait_for(lambda: "starting Ray" in script.text or script.process.poll() is not None, "the start")
        assert script.process.poll() is None, script.text
        return script


@pytest.fixture
def job(engine, folder):
    return lambda *words, **options: Job(engine, folder, *words, **options)


def test_the_job_gets_its_files_flags_and_secrets_and_its_exit_code_comes_back(job, engine):
    vime = """
    cat "$INPUTS/rows.jsonl"; touch "$INPUTS/model/x" 2>/dev/null || echo read-only
    echo "$7 $8 $A_SECRET ${UNLISTED:-unset} $(ulimit -Sn) $(cat /proc/1/comm)"
    mkdir -p "$OUTPUT/a/b" && echo written >"$OUTPUT/a/b/c"
    exit 7
    """
    tiny = job(vime, {"secrets": ["A_SECRET"], "container.args": ["--ulimit", "nofile=256:4096"]})
    script = tiny.start("--fresh", "--accept-changes", env={"A_SECRET": "hush", "UNLISTED": "1"})
    assert script.wait() == 7, script.text
    limit = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 4096)
    assert script.text == f"rows\nread-only\n--fresh --accept-changes hush unset {limit} docker-init\n"
    assert engine.containers() == []
    assert (tiny.output / "a/b/c").stat().st_uid == 0
    command = [*engine.as_user(tiny.folder), "sh", "-c", 'cat "$0/a/b/c" && rm -r "$0"', tiny.output]
    assert subprocess.check_output(command) == b"written\n"
    assert not list(tiny.folder.rglob("ran"))


def test_all_that_is_missing_is_named_and_nothing_is_created(job, engine, folder):
    changes = {"data.path": folder / "no.jsonl", "python_path": [f"{folder}/hooks"], "container.image": None}
    tiny = job("", changes)
    script = tiny.start()
    assert script.wait() == 1
    assert script.text.splitlines() == [
        f"error: {folder}/no.jsonl is missing on this host",
        f"error: {folder}/hooks is missing on this host",
        f"error: the image vime:{__version__}-cpu is missing; "
        "docker load a saved copy, or in a checkout of vime, run: docker/build.sh cpu",
    ]
    assert not any(path.exists() for path in (folder / "no.jsonl", folder / "hooks", tiny.output.parent))
    script = tiny.start(env={"DOCKER_HOST": f"unix://{folder}/no-socket"})
    assert (script.wait(), "the Docker engine does not answer" in script.text) == (1, True)


def test_a_second_start_is_refused_and_stop_saves_even_after_a_recompile(job, engine):
    tiny = job(RUNS)
    first, second = tiny.start_running(), tiny.start()
    assert (second.wait(), "tiny is already running on local" in second.text) == (1, True)
    tiny.compile({"seed": 5})
    said = tiny.start(script="stop.sh").assert_succeeds().text
    assert said == "waiting for tiny to stop on local\nvime: saving\ntiny has stopped on local\n"
    assert engine.containers() == []
    assert (first.wait(), (tiny.output / "saved").exists()) == (15, True)
    assert tiny.start(script="stop.sh").assert_succeeds().text == "tiny is not running on local\n"


def test_sigterm_reaches_the_job(job, engine):
    script = job(RUNS).start_running()
    script.process.terminate()
    assert (script.wait(), engine.containers()) == (15, [])


def test_stop_now_saves_nothing(job, engine):
    tiny = job(RUNS)
    script = tiny.start_running()
    assert tiny.start("--at-once", script="stop.sh").wait() == 2
    tiny.start("--now", script="stop.sh").assert_succeeds()
    assert (script.wait(), engine.containers(), (tiny.output / "saved").exists()) == (2, [], False)


def test_under_nohup_the_job_ignores_sighup(job):
    script = job(RUNS).start_running(wrapper=["nohup"])
    script.process.send_signal(signal.SIGHUP)
    script.process.send_signal(signal.SIGINT)
    assert (script.wait(), "saving" in script.text) == (2, False)


def test_a_terminal_is_passed_on_and_ctrl_c_leaves_no_container(job, engine):
    ours, theirs = pty.openpty()
    script, screen = job(f"[[ -t 2 ]] && echo a terminal\n{RUNS}").start(stream=theirs), b""
    os.close(theirs)
    with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while b"starting Ray" not in screen:
            screen += terminal.read(4096)
        script.process.send_signal(signal.SIGINT)
        script.wait()
    assert b"a terminal" in screen
    assert (script.wait(), engine.containers()) == (2, [])


def test_detach_returns_once_the_job_runs_and_shows_a_refusal(job, engine):
    script = job("echo refused >&2; exit 3").start("--detach")
    assert (script.wait(), script.text, engine.containers()) == (3, "refused\n", [])
    tiny = job(RUNS, {"secrets": ["A_SECRET"]})
    assert "docker logs --follow vime-tiny-local" in tiny.start("--detach").assert_succeeds().text
    assert engine.inspect()["State"]["Running"]
    tiny.start(script="stop.sh").assert_succeeds()
    assert (tiny.output / "saved").exists()
    assert engine.containers() == []


@pytest.mark.parametrize("way", ["its own path", "a link", "a mount"])
def test_a_model_in_a_hugging_face_cache_can_be_read(job, folder, way):
    snapshot, blobs = folder / "cache/snapshots/0a", folder / "cache/blobs"
    for path in (snapshot, blobs):
        path.mkdir(parents=True)
    (blobs / "1b").write_text("weights\n")
    for name, target in {"a": "../../blobs/1b", "b": blobs / "1b", "c": "a"}.items():
        (snapshot / name).symlink_to(target)
    (folder / "linked").symlink_to(snapshot)
    path = {"its own path": snapshot, "a link": folder / "linked", "a mount": "/models/m/0a"}[way]
    tiny = job(f"cd {path} && cat a b c", {"model.path": path})
    if way == "a mount":
        tiny.compile({"container.mounts": [*tiny.keys["container"]["mounts"], f"{snapshot.parent}:/models/m"]})
    assert tiny.start().assert_succeeds().text == "weights\n" * 3


def test_a_hub_model_shares_the_users_cache(job, folder):
    tiny = job('echo "$HF_ENDPOINT" >"$HF_HUB_CACHE/file"', {"model.path": "us/tiny"})
    tiny.start(env={"HOME": str(folder), "HF_ENDPOINT": "a mirror"}).assert_succeeds()
    assert (folder / ".cache/huggingface/hub/file").read_text() == "a mirror\n"


def test_an_output_below_a_moved_mount_is_not_made_on_the_host(job, folder):
    (folder / "big").mkdir()
    tiny = job(f"mkdir {folder}/out/tiny", {"output_root": folder / "out"})
    tiny.compile({"container.mounts": [*tiny.keys["container"]["mounts"], f"{folder}/big:{folder}/out"]})
    tiny.start().assert_succeeds()
    assert ((folder / "big/tiny").exists(), (folder / "out").exists()) == (True, False)


def test_every_match_of_a_pattern_is_seen(job, folder):
    (folder / "shards").mkdir()
    for name in "ab":
        (folder / f"shards/{name}.jsonl").write_text(name)
    tiny = job(f"cat {folder}/shards/*", {"data.path": folder / "shards/*.jsonl"})
    assert tiny.start().assert_succeeds().text == "ab"


def test_a_worker_needs_neither_data_nor_hooks(job):
    nodes = [{"name": name, "address": f"10.77.0.{n}", "interface": "lo"} for n, name in enumerate("ab", 1)]
    changes = {"cluster.nodes": nodes, "data.path": "/no/rows.jsonl", "python_path": ["/no/hooks"]}
    tiny = job('echo "$RAY_AUTH_TOKEN"', changes, node="b")
    assert tiny.start(env={"RAY_AUTH_TOKEN": "f00d"}).assert_succeeds().text == "f00d\n"


@pytest.mark.parametrize("is_privileged", [True, False])
def test_an_ascend_jobs_flags(job, engine, folder, is_privileged):
    """The container is created and never started."""
    changes = {"cluster": {"hardware": "a3", "devices": [2, 3]}, "secrets": ["A_SECRET"]}
    tiny = job("", changes | {"container.privileged": is_privileged, "container.shm_size": "500g"})
    (folder / "docker").write_text(
        '#!/bin/bash\necho "$@" >>words\n[[ $1 != run ]] || set -- create "${@:2}"\n'
        f'exec {engine.folder}/bin/docker "$@"\n'
    )
    (folder / "docker").chmod(0o755)
    tiny.start(env={"PATH": f"{folder}:/usr/bin:/bin", "A_SECRET": "hush"}).assert_succeeds()
    container = engine.inspect()
    host = container["HostConfig"]
    assert container["State"]["Status"] == "created"
    assert (host["Privileged"], host["NetworkMode"], host["ShmSize"]) == (is_privileged, "host", 500 << 30)
    assert "A_SECRET=hush" in container["Config"]["Env"]
    assert "hush" not in (folder / "words").read_text()
    npus = [] if is_privileged else [f"davinci{number}" for number in range(4)]
    devices = [device["PathOnHost"].removeprefix("/dev/") for device in host["Devices"]]
    assert devices == [*npus, "davinci_manager", "devmm_svm", "hisi_hdc"]
    read_only = {mount["Target"]: mount["Source"] for mount in host["Mounts"] if mount.get("ReadOnly")}
    assert read_only["/usr/local/bin/npu-smi"] == "/usr/local/sbin/npu-smi"
    driver = {"/usr/local/Ascend/driver", "/usr/local/dcmi", "/etc/ascend_install.info", "/etc/hccn.conf"}
    assert driver <= read_only.keys()
    tiny.start(script="stop.sh").assert_succeeds()
    assert engine.containers() == []


def test_a_missing_device_is_named(job):
    script = job("", {"cluster": {"hardware": "a2", "devices_per_node": 6}, "container.privileged": False}).start()
    assert script.wait() == 1
    assert script.text == "error: /dev/davinci5 is missing on this host; is Ascend's driver loaded?\n"
