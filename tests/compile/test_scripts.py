"""What the generated scripts say, and what they hand to the programs that they start."""

import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.lint import DENSE, findings_for
from tests.support.specs import make_job
from vime.compile.folder import Folder
from vime.compile.render import render
from vime.compile.templating import code, shell
from vime.runtime.devices.ascend.vllm import vllm_launch
from vime.spec.job_file import JobFile
from vime.spec.planning.layout import Layout
from vime.spec.rules.variables import variable_value

TOOLS = Path(sys.executable).parent
AWKWARD = "a b 'c' \"d\" $(touch ran) ${X} `touch ran` \\\n中文 “e” ~ * !,"
NODES = [
    {"name": "a", "address": "192.0.2.1", "interface": "eth1"},
    {"name": "b", "address": "192.0.2.2", "interface": "eth2", "devices": [8, 9, 10, 11]},
]
ASCEND = {"cluster": {"hardware": "a3", "nodes": NODES, "devices_per_node": 4}, "output_root": "/runs"}
# Like CANN's own, it reads unset variables, fails a command, takes its caller's arguments and overwrites.
SET_ENV = 'false\nexport PYTHONPATH=/cann:$PYTHONPATH CANN_SAW="$*" ATB_SETTING=theirs\n'
RECORDER = f"#!{sys.executable}\nimport json, os, sys\nprint(json.dumps([sys.argv[1:], dict(os.environ)]))\n"


def launch(tmp_path, changes, node, *flags, script="launch.sh"):
    """Runs a launch.sh up to where it hands over. Returns the supervisor's arguments and environment."""
    for name, text in {
        "cann/ascend-toolkit/set_env.sh": f"{SET_ENV}export ASCEND_HOME_PATH={tmp_path}/cann/cann-9.1.0",
        "cann/nnal/atb/set_env.sh": SET_ENV,
        "bin/vime": RECORDER,
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    job = make_job(ASCEND | {"cluster.cann_path": tmp_path / "cann"} | changes)
    Folder(tmp_path / "a moved folder", render(job)).write()
    env = {"PATH": f"{tmp_path}/bin:{os.defpath}", "RAY_ADDRESS": "elsewhere", "CDPATH": "/"}
    script = f"a moved folder/nodes/{node}/{script}"
    return json.loads(subprocess.check_output([script, *flags], cwd=tmp_path, env=env))


def test_a_worker_gets_ascends_environment_and_its_own_place(tmp_path):
    words, env = launch(tmp_path, {}, "b", "--fresh")
    assert words[:7] == [
        "supervisor",
        "start",
        "--job",
        f"{tmp_path}/a moved folder/job.json",
        "--node",
        "b",
        "--fresh",
    ]
    assert words[words.index("--address") + 1] == "192.0.2.1:21000"
    assert json.loads(words[words.index("--resources") + 1])["NPU"] == 4
    assert "RAY_ADDRESS" not in env
    assert (
        env.items()
        >= {
            "ASCEND_RT_VISIBLE_DEVICES": "8,9,10,11",
            "RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES": "1",
            "HCCL_IF_IP": "192.0.2.2",
            "HCCL_SOCKET_IFNAME": "=eth2",
            "GLOO_SOCKET_IFNAME": "eth2",
            "HCCL_HOST_SOCKET_PORT_RANGE": "21200-21299",
            "HCCL_NPU_SOCKET_PORT_RANGE": "21300-21399",
            "VLLM_ASCEND_ENABLE_NZ": "0",
            "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True",
            "CUDA_DEVICE_MAX_CONNECTIONS": "1",
            "CANN_SAW": "",
        }.items()
    )


def test_without_a_container_rehearse_sh_loads_cann_and_needs_no_slurm_job(tmp_path):
    slurm = {"hardware": "a3", "cann_path": f"{tmp_path}/cann", "slurm": {"nodes": 2, "options": {"partition": "a b"}}}
    changes = {"cluster.nodes": None, "container": False} | {f"cluster.{key}": value for key, value in slurm.items()}
    words, env = launch(tmp_path, changes, "node-0", "--keep", AWKWARD, script="rehearse.sh")
    assert words == ["rehearse", f"{tmp_path}/a moved folder/job.json", "--on-device", "--keep", AWKWARD]
    assert (env["ATB_SETTING"], env["CANN_SAW"]) == ("theirs", "")
    readme = (tmp_path / "a moved folder/README.md").read_text()
    assert "--gres=npu:4 --exclusive --mem=0 '--partition=a b' nodes/node-0/rehearse.sh" in readme


def test_an_upstream_job_has_no_rehearsal():
    files = render(make_job({"runtime": "upstream"}, DENSE))
    assert not any("rehearse" in name + text for name, text in files.items() if not name.endswith(".py"))


def test_tritons_script_is_read_where_cann_has_one(tmp_path):
    assert "FROM_TRITON" not in launch(tmp_path, {}, "a")[1]
    (script := tmp_path / "cann/cann-9.1.0/share/info/ascendnpu-ir/bin/set_env.sh").parent.mkdir(parents=True)
    script.write_text("export FROM_TRITON=yes$NEVER_SET")
    assert launch(tmp_path, {}, "a")[1]["FROM_TRITON"] == "yes"


@pytest.mark.parametrize(
    ("changes", "is_expandable", "trainers_queue", "engines_queue"),
    [
        ({}, True, "2", "2"),
        ({"placement": "colocated"}, False, "2", "2"),
        ({"rollout.eager": False}, True, "2", "1"),
        ({"rollout.eager": False, "placement": "colocated"}, False, "2", "1"),
        ({"rollout.eager": False, "env.TASK_QUEUE_ENABLE": 0}, True, "0", "0"),
        ({"env.PYTORCH_NPU_ALLOC_CONF": "expandable_segments:False"}, False, "2", "2"),
    ],
    ids=str,
)
def test_the_allocator_and_the_task_queue_suit_the_job(tmp_path, changes, is_expandable, trainers_queue, engines_queue):
    job, (_, env) = make_job(ASCEND | changes), launch(tmp_path, changes, "a")
    engines_env = env | vllm_launch(job, Layout.of(job).engines[0]).env
    assert (env["TASK_QUEUE_ENABLE"], engines_env["TASK_QUEUE_ENABLE"]) == (trainers_queue, engines_queue)
    assert engines_env["PYTORCH_NPU_ALLOC_CONF"] == f"expandable_segments:{is_expandable}"
    assert list(variable_value.check(job.model_copy(update={"env": engines_env}))) == []


def test_an_engine_takes_its_share_of_the_devices_that_a_platform_has_given(monkeypatch):
    monkeypatch.setenv("VIME_GIVEN_DEVICES", "2,3,5,6")
    cluster = {"hardware": "a2", "platform": {"nodes": 1}, "devices_per_node": 4}
    job = make_job({"cluster": cluster, "output_root": "/runs", "rollout.devices": 2, "rollout.devices_per_engine": 2})
    assert vllm_launch(job, Layout.of(job).engines[0]).env["ASCEND_RT_VISIBLE_DEVICES"] == "5,6"


def test_the_specs_env_wins_over_cann_and_over_vime(tmp_path):
    wanted = {"ATB_SETTING": "ours", "HCCL_CONNECT_TIMEOUT": "300", "AWKWARD": AWKWARD}
    words, env = launch(tmp_path, {"env": wanted}, "a")
    assert env.items() >= wanted.items()
    assert words[words.index("--dashboard-host") + 1] == "127.0.0.1"
    assert not (tmp_path / "ran").exists()


def test_the_runtime_env_has_nothing_of_one_node_and_nothing_that_ray_would_expand():
    files = render(make_job(ASCEND | {"env": {"PLAIN": "1", "WITH_DOLLAR": "$HOME"}}))
    variables = json.loads(files["runtime-env.json"])["env_vars"]
    assert variables["PLAIN"] == "1"
    assert not variables.keys() & {
        "WITH_DOLLAR",
        "ASCEND_RT_VISIBLE_DEVICES",
        "HCCL_IF_IP",
        "GLOO_SOCKET_IFNAME",
    }


def test_job_json_reads_back_as_the_job(tmp_path):
    job = make_job(ASCEND | {"eval.data.x": "/e.jsonl", "data.prompt_suffix": AWKWARD, "cluster.host_memory": "1t"})
    (tmp_path / "job.json").write_text(render(job)["job.json"])
    assert JobFile.read(tmp_path / "job.json").job.model_dump() == job.model_dump()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        ASCEND,
        ASCEND | {"container": False, "cluster.cann_path": f"/{AWKWARD}"},
        ASCEND | {"output_root": f"/{AWKWARD}", "env.X": AWKWARD, "container": {"args": [AWKWARD], "user": "1:1"}},
        {
            "cluster": {"hardware": "a2", "slurm": {"nodes": 2, "options": {"comment": "a b"}}},
            "output_root": "/r",
        },
        ASCEND | {"cluster.nodes": [{"name": name, "address": f"{name}.example"} for name in "abcde"]},
        {"cluster": {"hardware": "a2", "platform": {"nodes": 2}}, "output_root": "/r"},
    ],
    ids=["cpu", "two nodes", "bare metal", "awkward text", "slurm", "host names", "platform"],
)
def test_scripts_are_clean_under_shellcheck_and_shfmt(tmp_path, changes):
    files = render(make_job(changes))
    Folder(tmp_path / "job", files).write()
    scripts = [name for name in files if name.endswith((".sh", ".sbatch"))]
    for tool in ([TOOLS / "shellcheck"], [TOOLS / "shfmt", "-d"]):
        result = subprocess.run([*tool, *scripts], cwd=tmp_path / "job", capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("locale", ["C", "C.UTF-8"])
def test_any_text_comes_out_of_bash_as_it_went_in(locale):
    rng = random.Random(0)
    alphabet = [*map(chr, range(1, 128)), *"中é“’\u00a0\u2028\u202e😀", "$(x)", "${X}"]
    texts = ["", *("".join(rng.choices(alphabet, k=rng.randint(1, 12))) for _ in range(2000))]
    script = "".join(f"printf '%s\\0' {shell(text)}\n" for text in texts)
    printed = subprocess.check_output(["bash"], input=script.encode(), env={"LC_ALL": locale})
    assert printed.decode().split("\0")[:-1] == texts


@pytest.mark.parametrize(("text", "span"), [("a", "`a`"), ("a``b", "``` a``b ```"), ("a\n# b", '`"a\\n# b"`')])
def test_text_cannot_leave_its_code_span(text, span):
    assert code(text) == span


@pytest.mark.parametrize("runtime", ["bundled", "upstream"])
def test_lint_refuses_every_name_that_a_script_would_overwrite(runtime):
    changes = {"cluster.slurm.nodes": 2, "model.path": "Qwen/Qwen3-4B", "runtime": runtime}
    files = render(make_job(changes, DENSE))

    def assigned(*scripts):
        text = "".join(text for name, text in files.items() if name.endswith(scripts))
        code = re.sub(r"(?m)^\s*(#|local ).*", "", text)
        names = re.findall(r"(?m)(?:^\s*|if |! |-A )([a-z_]+)\+?=|for ([a-z_]+) in", code)
        local = " ".join(re.findall(r"\blocal (.*)", text))
        return {"".join(name) for name in names} - set(re.findall(r"\w+", local))

    def refused(more):
        return {found.key for found in findings_for(changes | more) if found.rule == "reserved-variable"}

    # The other two are assigned once the job has started.
    secrets = sorted(
        assigned("container.sh", "docker.sh", "rehearse.sh", "launch.sh", "train.sh", ".sbatch") - {"client", "step"}
    )
    assert {"image", "running", "device", "task"} < set(secrets)
    assert refused({"secrets": secrets}) == {f"secrets.{index}" for index in range(len(secrets))}
    env = assigned("launch.sh", "train.sh")
    assert refused({"env": dict.fromkeys([*env, "image"], "1")}) == {f"env.{name}" for name in env}


def test_a_name_is_free_where_no_script_of_the_job_uses_it():
    assert findings_for({"container": False, "secrets": ["image", "task", "flags"]}) == []


def test_a_secret_wins_over_vimes_own_value():
    files = render(make_job(ASCEND | {"secrets": ["HCCL_CONNECT_TIMEOUT"]}))
    assert "HCCL_CONNECT_TIMEOUT" not in files["shared/launch.sh"] + files["runtime-env.json"]


def test_the_readme_says_where_to_start_a_job_with_relative_paths():
    relative = {"data.path": "data/rows.jsonl", "python_path": ["hooks"], "model.path": "./model"}
    start = render(make_job(relative))["README.md"].partition("## Stop")[0]
    assert all(f"`{path}`" in start for path in ("runs", "data/rows.jsonl", "hooks", "./model"))
    assert "\nTHIS_FOLDER/nodes/local/launch.sh\n" in start
    assert "\nnodes/local/launch.sh\n" in render(make_job({"output_root": "/runs"}))["README.md"]


def test_the_readme_names_the_algorithm():
    assert "\nDr. GRPO on `/models/tiny`" in render(make_job({"algorithm.name": "dr_grpo"}))["README.md"]


@pytest.mark.parametrize(("key", "nodes"), [("policy_loss", "ab"), ("advantage", "a"), ("dynamic_sampling", "a")])
def test_python_path_is_mounted_on_the_nodes_that_import_a_function(key, nodes):
    changes = {"cluster.nodes": [{"name": name, "address": f"192.0.2.{at}"} for at, name in enumerate("abc", 1)]}
    changes |= {"container": True, "output_root": "/runs", "train.devices": 4, "python_path": ["/parts"]}
    files = render(make_job(changes | {f"algorithm.{key}.function": "my.part"}))
    assert f"\n[[ $VIME_NODE != @({'|'.join(nodes)}) ]] || add_mount ro /parts\n" in files["shared/docker.sh"]
