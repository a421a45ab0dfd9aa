"""Which spec lines follow from a node's results. The times here are given, not measured."""

import math
from pathlib import Path

import pytest
import yaml

from vime.rehearsal.on_device.fast_paths import FAST_PATHS, OVERLAP, advise, as_yaml, with_switches, without_fast_paths
from vime.rehearsal.on_device.outcomes import Check, Outcome, Timing
from vime.rehearsal.on_device.report import Report
from vime.spec.lint import lint
from vime.spec.loading.loader import load

SPECS = sorted((Path(__file__).parents[2] / "specs").glob("*-*.yaml"))
DENSE = next(path for path in SPECS if path.stem == "qwen3-4b")
SLOW, QUICK = [2.0, 2.1, 2.2, 2.3, 2.4], [1.0, 1.1, 1.2, 1.3, 9.0]
FASTER, SLOWER, SAME = Timing("it", SLOW, QUICK), Timing("it", QUICK, SLOW), Timing("it", SLOW, SLOW)


def all_paths(**fields):
    return {path.name: Outcome((path.name,), **fields) for path in FAST_PATHS}


def values(job, outcomes, **options):
    return {line.key: line.value for line in advise(job, outcomes, **options)}


@pytest.mark.parametrize(
    ("fast", "verdict"),
    [
        (QUICK, "faster: it takes 1.20 s with it, and 2.20 s without"),
        ([3.0, 3.1, 3.2, 3.3, 3.4], "slower: it takes 3.20 s"),
        ([1.0, 1.1, 1.2, 2.1, 2.2], "no clear difference"),
    ],
)
def test_only_a_gain_that_stands_out_from_the_noise_counts(fast, verdict):
    assert str(Timing("it", SLOW, fast)).startswith(verdict)


def test_a_steady_but_tiny_gain_does_not_count():
    assert (
        str(Timing("it", [0.0102] * 5, [0.01] * 5))
        == "no clear difference: it takes 10 ms with it, and 10.2 ms without"
    )


@pytest.mark.parametrize("path", SPECS, ids=lambda path: path.stem)
@pytest.mark.parametrize("fields", [{"timing": FASTER}, {"error": "it hung"}], ids=["faster", "failed"])
def test_the_lines_pass_lint_as_they_are_printed(tmp_path, path, fields):
    job = load(path).job
    lines = advise(job, all_paths(**fields))
    (spec := tmp_path / "job.yaml").write_text("\n".join([f"extends: {path}", *as_yaml(lines)]))
    report = lint([str(spec)])
    assert [found.message for found in report.findings if found.severity == "error" or "timing" in fields] == []
    are_on = [each.is_on(report.specs[0].job) for each in FAST_PATHS]
    assert are_on == ([True, True, not job.is_colocated] if "timing" in fields else [False] * 3)


def test_graphs_come_with_room_for_them_and_not_where_lint_refuses_them():
    graphs = {"graphs": Outcome(("graphs",), timing=FASTER)}
    full = load(DENSE, ["rollout.memory_fraction=0.9"]).job
    assert yaml.safe_load("\n".join(as_yaml(advise(full, graphs)))) == {
        "rollout": {"eager": False, "memory_fraction": 0.8}
    }
    assert advise(load(DENSE, ["env.ASCEND_LAUNCH_BLOCKING=1"]).job, graphs) == []


@pytest.mark.parametrize("fields", [{}, {"timing": SAME}, {"timing": SLOWER}, {"why_not_tried": "no"}], ids=str)
def test_no_line_claims_a_speed_that_was_not_measured(fields):
    assert advise(load(DENSE).job, all_paths(**fields)) == []


def test_every_check_of_a_path_counts():
    job, outcomes = load(DENSE).job, all_paths(timing=FASTER)
    outcomes["kernel RoPE"] = Outcome(("fused_kernels",), timing=SLOWER)
    outcomes["pause"] = Outcome(("overlap",), checks=[Check("gap", math.nan, 1, "")])
    assert values(job, outcomes) == {"rollout.eager": False, "train.overlap": False}
    assert "train.overlap" not in values(job, all_paths(timing=FASTER), ruled_out=frozenset({OVERLAP}))


def test_a_failed_path_fails_only_the_job_that_uses_it():
    outcomes = all_paths(error="it hung")
    assert Report(without_fast_paths(load(DENSE).job), outcomes=outcomes).reasons_not_to_run() == []
    job = load(DENSE, ["rollout.eager=false", "train.fused_kernels=false"]).job
    assert Report(job, outcomes=outcomes).reasons_not_to_run() == [
        "the job uses graphs, which failed here, so set rollout.eager: true"
    ]


def test_overlap_is_tried_with_the_correction_that_the_spec_would_get():
    job = with_switches(load(DENSE).job, {"train.overlap": True})
    assert job == load(DENSE, ["train.overlap=true"]).job
    assert without_fast_paths(job).algorithm.correction is False


def test_a_job_that_runs_several_steps_ahead_keeps_its_number_unless_overlap_fails():
    job = load(DENSE, ["train.overlap=4"]).job
    assert values(job, all_paths(timing=FASTER))["train.overlap"] == 4
    failed = {"overlap": Outcome(("overlap",), error="it hung")}
    assert values(job, failed) == {"train.overlap": False}
    assert "set train.overlap: false" in Report(job, outcomes=failed).reasons_not_to_run()[0]
