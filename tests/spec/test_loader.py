import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from vime.spec.families.presets import PRESETS
from vime.spec.findings import SpecError
from vime.spec.job_file import JobFile
from vime.spec.lint import lint
from vime.spec.loading import loader
from vime.spec.loading.loader import load
from vime.spec.loading.parser import MAX_VALUES

CLEAN = """\
name: job
cluster:
  hardware: a2
  host_memory: 1099511627776B
container: {shm_size: 512000MiB}
model: {path: /models/Qwen3-4B}
data:
  path: /data/rows.jsonl
  shuffle: false
  chat_template: {enable_thinking: false}
reward: math
rollout:
  eager: true
  max_response_tokens: 8192
train:
  steps: 200
  optimizer: {lr: 0.000001}
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(content, name="job.yaml"):
    os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
    with open(name, "wb") as file:
        file.write(content if isinstance(content, bytes) else content.encode())
    return name


def refusals(content, *overrides):
    with pytest.raises(SpecError) as caught:
        load(write(content), overrides)
    return caught.value.findings


SAME_JOB = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "UTF-16 from Windows": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-be"),
    "UTF-32": CLEAN.encode("utf-32"),
    "document markers": f"---\n{CLEAN}...\n",
    "a closing marker": f"{CLEAN}---\n",
    "Chinese comments": "# 训练任务：数学\n" + CLEAN.replace(": 200", ": 200  # 步数：二百"),
    "merge keys": CLEAN.replace("  steps: 200", "  <<: [&a {steps: 200}, {steps: 9}, *a]"),
    "an alias": CLEAN.replace("shuffle: false", "shuffle: &no false").replace("ing: false", "ing: *no"),
    "an exponent": CLEAN.replace("0.000001", "1e-6"),
    "underscores": CLEAN.replace("8192", "8_192"),
    "quotes": CLEAN.replace("8192", "'8192'").replace("0.000001", '"1e-6"').replace("false", '"false"'),
    "capitals": CLEAN.replace("a2", "A2").replace("math", "Math").replace("true", "True"),
    "yes and off": CLEAN.replace("true", "yes").replace("false", "off"),
    "sizes": CLEAN.replace("1099511627776B", "1TiB").replace("512000MiB", "500g"),
}


@pytest.mark.parametrize("content", SAME_JOB.values(), ids=SAME_JOB)
def test_a_spec_as_people_save_it_is_the_same_job(content):
    assert load(write(content)).job == load(write(CLEAN, "clean.yaml")).job


AMBIGUOUS = {
    "a tab": (CLEAN.replace("  steps", "\tsteps"), 16, "tab"),
    "a later tab": (CLEAN.replace("  optimizer", "\toptimizer"), 17, "tab"),
    "a full-width colon": (CLEAN.replace("reward: ", "reward："), 11, "full-width colon"),
    "one on the first line": (CLEAN.replace("name: ", "name："), 1, "full-width colon"),
    "one in a first key": (CLEAN.replace("steps: ", "steps： "), 16, "full-width colon"),
    "one in a last key": (CLEAN.replace("tokens: ", "tokens："), 14, "full-width colon"),
    "one after a section": (CLEAN.replace("train:", "train："), 15, "full-width colon"),
    "one in braces": (CLEAN.replace("lr: ", "lr："), 17, "full-width colon"),
    "one in an only key": (CLEAN + "env:\n  A：1\n", 19, "full-width colon"),
    "a wide space": (CLEAN.replace("  optimizer", "\u3000optimizer"), 17, "wide"),
    "a no-break space": (CLEAN.replace("reward: ", "reward:\xa0"), 11, "no-break space"),
    "a Markdown fence": (f"```yaml\n{CLEAN}```\n", 1, "Markdown fence"),
    "no space": (CLEAN.replace("reward: ", "reward:"), 11, "needs a space"),
    "two documents": (CLEAN + "---\nname: other\n", 18, "second YAML document"),
    "nothing": ("", 1, "empty"),
    "only comments": ("# to do\n", 1, "empty"),
    "a list": ("- name: job\n", 1, "map of keys"),
    "GBK": ((CLEAN + "# 训练\n").encode("gbk"), 18, "not UTF-8"),
    "a control character": (CLEAN.replace("math", "ma\x1bth"), 11, "U+001B"),
    "a size without a unit": (CLEAN.replace("512000MiB", "500"), 5, "with a unit"),
    "a tag": (CLEAN.replace("math", "!include x"), 11, "tag"),
}


@pytest.mark.parametrize(("content", "line", "cause"), AMBIGUOUS.values(), ids=AMBIGUOUS)
def test_an_ambiguous_file_is_refused_with_its_cause_and_line(content, line, cause):
    (found,) = refusals(content)
    assert cause in found.message
    assert found.position.line == line


def test_a_folder_and_a_missing_file_are_named():
    os.mkdir("specs")
    messages = [found.message for found in lint(["specs", "gone.yaml"]).findings]
    assert messages == [
        "cannot read gone.yaml: No such file or directory",
        "cannot read specs: it is a folder",
    ]
    assert lint(["specs"]).findings[0].hint == "name the specs in it: specs/*.yaml"


def test_every_structural_mistake_is_reported_at_once_with_its_position():
    content = CLEAN.replace("eager: true", "eagre: true").replace(": 200", ": many") + "reward: dapo\nsede:\n"
    assert [(f.position[1:], f.rule, f.key) for f in refusals(content)] == [
        ((13, 3), "unknown-key", "rollout.eagre"),
        ((16, 10), "invalid-value", "train.steps"),
        ((18, 1), "duplicate-key", "reward"),
        ((19, 1), "unknown-key", "sede"),
    ]


@pytest.mark.parametrize(
    ("override", "key", "words"),
    [
        ("cluster.devices=[x]", "cluster.devices.0", "a whole number"),
        (
            "cluster.nodes=[{name: a, adress: 192.0.2.1}]",
            "cluster.nodes.0.adress",
            "cluster.nodes.0.address?",
        ),
        ("data.path=['']", "data.path.0", "not empty"),
        ("data.path=[]", "data.path", "at least 1"),
        ("train.optimizer.betas=[0.9, 2]", "train.optimizer.betas.1", "below 1"),
        ("train.lr=1e-5", "train.lr", "did you mean train.optimizer.lr?"),
        ("reward=mth", "reward", "did you mean math?"),
        ("eval.data={}", "eval.data", "a map of at least 1"),
        ("model=null", "model.path", "required"),
        ("model.architecture=qwen3-4bb", "model.architecture", "did you mean qwen3-4b?"),
        ("model.architecture={num_key_value_head: 2}", "model.architecture", "num_key_value_heads?"),
        ("extends=base.yaml", "extends", "write `extends` in the spec"),
        ("python_path=[null]", "python_path.0", "not null"),
        ("cluster.slurm.nodes=4097", "cluster.slurm.nodes", "at most 4096"),
    ],
)
def test_one_bad_value_is_one_finding(override, key, words):
    (found,) = refusals(CLEAN, override)
    assert found.key == key
    assert words in f"{found.message} {found.hint}"


def test_extends_merges_maps_replaces_lists_and_rewards_and_null_restores_the_default():
    more = "python_path: [/a]\nenv: {A: 010, B: off, C: 1}\nseed: 7\n"
    write(CLEAN.replace("math", "{url: 'http://127.0.0.1/'}") + more, "bases/root.yaml")
    write("extends: root.yaml\nseed: 8\nrestarts: 1\n", "bases/middle.yaml")
    write("restarts: 2\n", "bases/last.yaml")
    own = "reward: {function: a.b}\npython_path: [/b]\nenv: {C: null}\ntrain: {optimizer: {lr: null}}\n"
    spec = load(write(f"extends: [../bases/middle.yaml, ../bases/last.yaml]\n{own}", "jobs/job.yaml"))
    job = spec.job
    assert (job.seed, job.restarts, job.train.steps, job.python_path) == (8, 2, 200, ("/b",))
    assert (job.reward.function, job.reward.url, job.env) == ("a.b", None, {"A": "010", "B": "off"})
    assert spec.position("seed") == ("bases/middle.yaml", 2, 7)
    assert spec.position("train.optimizer.lr") == ("jobs/job.yaml", 5, 9)
    assert spec.position("rollout.top_p") == ("bases/root.yaml", 12, 1)


def test_overrides_apply_in_order_and_defaults_follow_them():
    nodes = "cluster.nodes=[{name: a, address: 192.0.2.1}, {name: b, address: 192.0.2.2}]"
    spec = load(write(CLEAN), [nodes, "cluster.nodes.1.name=c", "train.parallel.tensor=2", "env.A=a=b"])
    assert [node.name for node in spec.job.cluster.nodes] == ["a", "c"]
    assert (spec.job.train.devices, spec.job.train.parallel.sequence) == (8, True)
    assert spec.job.env == {"A": "a=b"}
    assert spec.position("env.A") == ("--set", 4, 1)


def test_a_mistake_in_a_shared_base_is_reported_once_and_names_must_differ():
    write(CLEAN + "output_root: /runs\nenv: {IFS: x}\nlint: {ignore: [token-budget, small-cache]}\n", "base/b.yaml")
    paths = [write(f"extends: base/b.yaml\nname: {name[0]}\n", f"{name}.yaml") for name in ("a", "b", "b2")]
    findings = lint([*paths, "./a.yaml"]).findings
    assert [(f.position.file, f.rule) for f in findings] == [
        ("b2.yaml", "duplicate-name"),
        ("base/b.yaml", "reserved-variable"),
    ]


def test_a_config_file_counts_from_the_file_that_names_it_and_leaves_no_path():
    config = PRESETS["qwen3-8b"].config | {"architectures": ["X"], "rope_scaling": None, "use_cache": True}
    write(json.dumps(config, indent="\t"), "base/shape/config.json")
    write("model: {architecture: shape/config.json}\n", "base/model.yaml")
    job = load(write(CLEAN + "extends: base/model.yaml\n")).job
    assert job == load(write(CLEAN), ["model.architecture=Qwen3-8B"]).job
    assert "config.json" not in JobFile.of(job).to_json()


@pytest.mark.parametrize(("text", "words"), [("{", "is not JSON"), ("[1]", "has no usable hidden_size")])
def test_an_unusable_config_file_is_one_finding(text, words):
    (found,) = refusals(CLEAN, f"model.architecture={write(text, 'config.json')}")
    assert words in found.message


def chain(levels):
    for level in range(1, levels + 1):
        write(f"extends: {level + 1}.yaml\n" if level < levels else CLEAN, f"{level}.yaml")
    return "extends: 1.yaml\n"


def test_sixteen_levels_of_extends_are_allowed():
    assert load(write(chain(16))).job.name == "job"


def alias_bomb():
    levels = (f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))
    return "a0: &a0 x\n" + "".join(levels)


def many_nodes():
    items = (f"{{name: n{n}, address: 10.0.{n // 200}.{n % 200 + 1}}}" for n in range(4097))
    return CLEAN.replace("  hardware: a2", f"  hardware: a2\n  nodes: [{', '.join(items)}]")


TOO_MUCH = {
    "bytes": (lambda: CLEAN + "#" * (1 << 20), "1 MiB"),
    "nesting": (lambda: "a: " + "[" * 400_000, "32 levels"),
    "values": (lambda: "a: [" + "1," * 100_001 + "]", "100,000 values"),
    "alias bomb": (alias_bomb, "100,000 values"),
    "aliases of long text": (lambda: f"a: &a {'x' * 500_000}\nsecrets: [{'*a,' * 90_000}]", "100,000 values"),
    "levels": (lambda: chain(17), "16 levels"),
    "cycle": (lambda: f"extends: {write('extends: ./job.yaml', 'other.yaml')}", "forms a cycle"),
    "nodes": (many_nodes, "at most 4,096"),
    "unknown keys": (lambda: CLEAN + "".join(f"k{n}: 1\n" for n in range(90_000)), "unknown key"),
    "duplicate keys": (lambda: "".join(f"a: {{k{n}: 1}}\n" for n in range(45_000)), "set twice"),
}


ROOT = str(Path(__file__).parents[2])
LINT_IN_500_MB = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (500_000_000,) * 2)
import vime.cli.lint, vime.cli.main
from tests.support.work import counting_calls
with counting_calls() as work:
    code = vime.cli.main.main(["lint", sys.argv[1]])
print(work.calls)
sys.exit(code)
"""


@pytest.mark.parametrize(("make", "words"), TOO_MUCH.values(), ids=TOO_MUCH)
def test_a_limit_is_refused_with_bounded_work_and_500_mb(make, words):
    result = subprocess.run(
        [sys.executable, "-c", LINT_IN_500_MB, write(make())],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": ROOT},
    )
    assert (result.returncode, result.stderr) == (1, "")
    assert words in result.stdout
    assert int(result.stdout.splitlines()[-1]) < 60 * MAX_VALUES


def test_a_base_that_many_paths_lead_to_is_read_once(monkeypatch):
    for level in range(15):
        write(f"extends: [{', '.join([f'{level + 1}.yaml'] * 8)}]", f"{level}.yaml")
    write(CLEAN, "15.yaml")
    read_text, reads = loader.read_text, []

    def read_once(path, *rest):
        assert path not in reads
        reads.append(path)
        return read_text(path, *rest)

    monkeypatch.setattr(loader, "read_text", read_once)
    assert load("0.yaml").job.name == "job"
    assert len(reads) == 16
