"""Seeded random specs: none gives a traceback, and those that lint clean go all the way."""

import random
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.lint import CPU, DENSE, MOE, report_for
from tests.support.specs import write_spec
from tests.support.work import counting_calls
from vime.cli.findings import as_text
from vime.cli.lint import MACHINE_FORMATS
from vime.compile.render import render
from vime.spec.families.presets import PRESETS
from vime.spec.lint import lint
from vime.spec.loading.annotated import annotated_yaml
from vime.spec.loading.loader import load
from vime.spec.loading.tree import dotted
from vime.spec.loading.validation import all_keys
from vime.spec.planning.layout import Layout
from vime.spec.planning.plan import can_plan, plan
from vime.spec.planning.suggest import is_about_layout, suggest
from vime.spec.reference.starters import STARTERS

TEXTS = ["/a b/$(touch x)", '/it\'s "so"', "/数据/${X}`id`", "/a,b", "/new\nline", "/#!*?[a]\\", "/%s{{x}}"]
VALUES = [
    *("0", "1", "2", "3", "8", "-1", "0.5", "1e9", "1e999", ".nan", "1000000000", "9" * 5000, "null", "''"),
    *("true", "false", "x", "cpu", "fsdp", "colocated", "upstream", "a.b", "/a.jsonl", "1g", "2000-2001"),
    *(
        "[]",
        "[0]",
        "[[]]",
        "[null]",
        "[/a.jsonl]",
        "{}",
        "{a: b}",
        "{a: [{b: ~}]}",
        "{nodes: 2}",
        '"\\0"',
        "\udc80",
    ),
    "{data: {a: /a.jsonl}}",
]
SCRAPS = [*"\t\n :-#&*!|>[]{},'\"?%@\0：\ufeff", "<<: ", "&a ", "*a", "---\n", "extends: ", "!!binary ", "~"]


def go_all_the_way(path, overrides=()):
    report = lint([str(path)], overrides)
    for show in (as_text, *MACHINE_FORMATS.values()):
        show(report.findings)
    assert report.specs or report.has_errors
    for spec in report.specs:
        if can_plan(spec.job):
            plan(spec.job)
        shown = path.with_name("shown.yaml")
        shown.write_text(annotated_yaml(spec), encoding="utf-8")
        assert load(shown).job == spec.job
    return not report.has_errors


def test_mutated_text_never_gives_a_traceback(tmp_path):
    rng, path, clean = random.Random(1), tmp_path / "job.yaml", 0
    for _ in range(600):
        text = rng.choice(list(STARTERS.values()))
        for _ in range(rng.randint(1, 3)):
            at, source = rng.randrange(len(text)), rng.randrange(len(text))
            scrap = rng.choice([rng.choice(SCRAPS), "", text[source : source + 20]])
            text = text[:at] + scrap + text[at + rng.choice([0, 1, 9]) :]
        path.write_bytes(text.encode(rng.choice(["utf-8", "utf-16"]))[: rng.choice([None] * 9 + [301])])
        clean += go_all_the_way(path)
    assert 20 < clean < 500


def test_any_value_at_any_key_never_gives_a_traceback(tmp_path):
    rng, clean = random.Random(2), 0
    keys = [*map(dotted, all_keys()), "cluster.nodes.1.devices", "env.A", "eval.data.a.path", "a..b"]
    bases = (
        DENSE,
        MOE,
        CPU,
        DENSE | {"model": {"path": "/m", "architecture": PRESETS["qwen3-30b-a3b"].config}},
    )
    paths = [write_spec(tmp_path / f"{index}.yaml", base=base) for index, base in enumerate(bases)]
    for _ in range(1600):
        overrides = [f"{rng.choice(keys)}={rng.choice(VALUES)}" for _ in range(rng.randint(1, 2))]
        clean += go_all_the_way(rng.choice(paths), overrides)
    assert 50 < clean < 1000


def random_job(rng):
    count = rng.choice([1, 1, 2, 3])
    listed = [{"name": f"n-{n}", "address": f"192.0.2.{n + 1}"} for n in range(count)]
    listed[0] |= rng.choice([{}, {"interface": "eth0"}, {"devices": [0, 1, 2, 3]}])
    slurm = {"nodes": count, "options": {"comment": rng.choice(TEXTS), "exclusive": True}}
    mounts = {"mounts": [rng.choice(TEXTS)], "args": [rng.choice(TEXTS)], "privileged": False, "user": "1:1"}
    return {
        "cluster": {"hardware": rng.choice(["a2", "a2-32g", "a3", "cpu"])}
        | rng.choice([{}, {"nodes": listed}, {"slurm": slurm}]),
        "container": rng.choice([False, True, mounts]),
        "placement": rng.choice(["decoupled", "colocated"]),
        "output_root": rng.choice(TEXTS),
        "model.path": f"{rng.choice(TEXTS)}/{rng.choice(list(PRESETS))}",
        "data.path": f"{rng.choice(TEXTS)}.jsonl",
        "env": {name: rng.choice([*TEXTS, "", "~", "a=b"]) for name in rng.sample("ABC", rng.randint(0, 3))},
        "secrets": rng.choice([[], ["WANDB_API_KEY"]]),
        "python_path": rng.sample(TEXTS, rng.randint(0, 2)),
        "train.backend": rng.choice(["megatron", "fsdp"]),
        "train.parallel": {rng.choice(["tensor", "pipeline", "context"]): rng.choice([1, 1, 2, 4])},
        "rollout.devices_per_engine": rng.choice([1, 1, 2, 4]),
        "rollout.max_response_tokens": rng.choice([512, 2048, 16384]),
    }


@pytest.mark.parametrize("num_jobs", [6, pytest.param(30, marks=pytest.mark.slow)])
def test_whatever_lints_clean_has_a_sound_layout_and_scripts_that_pass_shellcheck(tmp_path, num_jobs):
    rng, scripts, compiled = random.Random(4), [], 0
    while compiled < num_jobs:
        report = report_for(random_job(rng))
        if report.has_errors:
            continue
        compiled, job = compiled + 1, report.specs[0].job
        layout = Layout.of(job)
        trainer = {(slot.node, slot.device) for slot in layout.trainer}
        engines = {(slot.node, slot.device) for engine in layout.engines for slot in engine.slots}
        assert (len(trainer), len(engines)) == (job.train.devices, job.rollout.devices)
        assert trainer == engines if job.is_colocated else trainer.isdisjoint(engines)
        for name, text in render(job).items():
            if str(name).endswith((".sh", ".sbatch")):
                scripts.append(tmp_path / str(compiled) / name)
                scripts[-1].parent.mkdir(parents=True, exist_ok=True)
                scripts[-1].write_text(text, encoding="utf-8")
    shellcheck = Path(sys.executable).with_name("shellcheck")
    result = subprocess.run([shellcheck, "--format=gcc", *scripts], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "")


def test_every_suggestion_lints_clean():
    rng, suggested, mended = random.Random(5), 0, 0
    for _ in range(60):
        changes = random_job(rng)
        before = report_for(changes)
        for suggestion in suggest(before.specs[0]):
            after = report_for(changes, overrides=suggestion.overrides)
            assert not after.has_errors and not any(is_about_layout(found.rule) for found in after.findings)
            assert after.specs[0].job == suggestion.job
            suggested, mended = suggested + 1, mended + before.has_errors
    assert suggested > 50 and mended > 20


@pytest.mark.parametrize(("host_memory", "count"), [("2TiB", 3), ("1GiB", 0)])
def test_suggestions_for_256_devices_take_bounded_work(host_memory, count):
    changes = {"cluster": {"hardware": "a3", "slurm": {"nodes": 16}, "host_memory": host_memory}}
    (spec,) = report_for(changes | {"model.path": "Qwen/Qwen3-235B-A22B"}).specs
    with counting_calls() as work:
        assert len(suggest(spec)) == count
    assert work.calls < 2_500_000


@pytest.mark.parametrize("count", [256, pytest.param(4096, marks=pytest.mark.slow)])
def test_compile_work_and_size_grow_linearly_with_the_nodes(tmp_path, count):
    def cost(count):
        nodes = [{"name": f"n{n}", "address": f"10.0.{n // 200}.{n % 200 + 1}"} for n in range(count)]
        path = tmp_path / "job.yaml"
        path.write_text(yaml.dump(DENSE | {"cluster": {"hardware": "a2", "nodes": nodes}}, Dumper=yaml.CDumper))
        with counting_calls() as work:
            report = lint([str(path)])
            assert report.findings == []
            size = sum(map(len, render(report.specs[0].job).values()))
        return work.calls, size

    cost(2)  # compiles the templates and the models
    (small_calls, small_size), (large_calls, large_size) = cost(count // 8), cost(count)
    assert large_size < 8.2 * small_size
    assert large_calls < 8.2 * small_calls
