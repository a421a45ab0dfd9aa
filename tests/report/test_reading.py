"""What the report says beyond its curves: a step's groups, prompts across steps, and symptoms."""

import os
import random

import pytest

from tests.report.test_report import MARKUP, Page, make_output
from vime.cli.main import main
from vime.runtime.algorithm.columns import sequence_of
from vime.runtime.output.paths import Output
from vime.runtime.output.report import samples
from vime.runtime.output.report.results import Results
from vime.runtime.output.report.symptoms import symptoms
from vime.runtime.output.rollouts import write_rollouts
from vime.runtime.sample import Sample


def save(folder, step, rewards, eval_set=None, text=None):
    """`rewards` has a list for each prompt."""

    def sequence(row, at, reward):
        response = text or f"answer {at} to prompt {row} at step {step}"
        sample = Sample(prompt=text or f"prompt {row}", label=text or row, response=response, tokens=[1, 2])
        sample.reward, sample.reward_parts, sample.reward_error = reward, {text or "format": 0.125}, text
        return sequence_of(sample, context={"origin": f"{text or 'rows.jsonl'}, row {row}"[-200:]})

    groups = [[[sequence(row, *each)] for each in enumerate(group)] for row, group in enumerate(rewards, 1)]
    Output(folder).rollouts.mkdir(exist_ok=True)
    write_rollouts(Output(folder).rollouts_of(step, eval_set), step, groups, bool(eval_set))


@pytest.fixture
def run(tmp_path):
    """Of ten prompts, the first is never solved and the second always. On aime, the second is solved from step 20."""
    folder = make_output(tmp_path / "job", steps=40, **{"reward/format": lambda step: 0.5})
    for step in range(1, 41):
        save(folder, step, [[0, 0.5], [1, 2], *([0, row / 10 + (step == 7)] for row in range(1, 9))])
    for step in range(0, 41, 4):
        save(folder, step, [[0], [step >= 20], [1]], "aime")
    return folder


@pytest.fixture
def report(tmp_path):
    def write(output, *flags):
        assert main(["report", str(output), *flags, "-o", str(tmp_path / "report.html")]) == 0
        return Page((tmp_path / "report.html").read_text(encoding="utf-8"))

    return write


def section(page, start, end="</section>"):
    return Page(page.html.partition(start)[2].partition(end)[0]).texts


def test_a_step_shows_its_worst_and_best_groups_with_their_parts_and_any_step_can_be_added(run, report):
    page = report(run)
    assert len([text for text in page.texts if text.startswith("Step ")]) == 8 and "Step 33" not in page.texts
    shown = section(page, "<summary>Step 40", "<summary>Step")
    assert [text for text in shown if text.startswith("prompt")] == [f"prompt {row}" for row in (3, 5, 1, 7, 9, 2)]
    assert shown.count("format") == shown.count("0.125") == 12
    asked = section(report(run, "--step", "33"), "<summary>Step 33", "<summary>Step")
    assert {f"answer 1 to prompt {row} at step 33" for row in range(1, 11)} <= set(asked)
    assert page.chart("Reward part: format")


def test_a_step_without_samples_is_refused(run, capsys):
    assert main(["report", str(run), "--step", "41", "-o", str(run / "report.html")]) == 1
    assert "there are no saved samples of step 41" in capsys.readouterr().err


def test_prompts_that_are_never_or_always_solved_are_listed(run, report):
    training = section(report(run), "<h3>Training", "<h3>Evaluation")
    assert [text for text in training if text.startswith(("Never", "Always", "prompt")) or " of " in text] == [
        *("Never solved", "1 of 10 prompts", "prompt 1"),
        *("Always solved", "1 of 10 prompts", "prompt 2"),
    ]


@pytest.mark.parametrize(("flags", "row"), [((), 2), (("--eval-prompt", "3"), 3)])
def test_one_evaluation_prompt_is_followed_across_steps(run, report, flags, row):
    followed = section(report(run, *flags), f"<summary>aime: prompt {row} across")
    answers = [text for text in followed if text.startswith("answer")]
    assert (len(answers), answers[0], answers[-1]) == (8, *(f"answer 0 to prompt {row} at step {n}" for n in (0, 40)))


def test_a_damaged_file_or_a_missing_pyarrow_is_named_and_the_few_samples_are_shown(run, report, capsys, monkeypatch):
    Output(run).rollouts_of(40).write_bytes(b"PAR1")
    assert "said at 40" in report(run).texts
    assert capsys.readouterr().err.count("step-40.parquet could not be read") == 1
    monkeypatch.setattr(samples, "find_spec", lambda name: None)
    assert "said at 1" in report(run).texts and "needs pyarrow" in capsys.readouterr().err


def test_a_samples_text_stays_text_wherever_it_is_shown(tmp_path, report):
    folder = make_output(tmp_path / "job", steps=1, **{f"reward/{MARKUP}": lambda step: 1})
    for eval_set in (None, "aime"):
        save(folder, 1, [[0], [1]], eval_set, MARKUP)
    page = report(folder)
    assert not {"script", "img"} & {tag for tag, _ in page.tags}
    assert page.texts.count(MARKUP) >= 12


@pytest.mark.parametrize("num_files", [20, pytest.param(10_000, marks=pytest.mark.slow)])
def test_a_page_of_ten_thousand_steps_stays_under_20_mb(tmp_path, report, num_files):
    folder = make_output(tmp_path / "job", steps=10_000, **{f"reward/{n}": lambda step: step % 7 for n in range(4)})
    save(folder, 1, [[0, 1] * 8] * (80 if num_files < 100 else 8), text='"' * 8000)  # each takes 5 bytes of HTML
    for step in range(2, num_files + 1):
        os.link(Output(folder).rollouts_of(1), Output(folder).rollouts_of(step))
    assert len(report(folder, "--step", "2").html.encode()) < 20e6


def found(tmp_path, seed=0, steps=400, **metrics):
    return symptoms(Results.read(make_output(tmp_path / str(seed), steps, seed=seed, **metrics), "job"))


def test_each_symptom_is_found_near_its_step(tmp_path, report):
    noise = random.Random(0).gauss
    metrics = {
        "entropy": lambda step: (0.8 if step < 340 else 0.05) + noise(0, 0.01),
        "truncated": lambda step: (0.05 if step < 200 else 0.5) + noise(0, 0.03),
        "eval/held": lambda step: 0.5 - abs(step - 100) / 1000 + noise(0, 0.02) if step % 10 == 0 else None,
    }
    steps = {symptom.title: symptom.step for symptom in found(tmp_path, **metrics)}
    expected = {"Entropy collapse": 340, "Growing truncation": 200, "Reward rises while evaluation falls": 100}
    assert steps == pytest.approx(expected, abs=20)
    assert {*expected, *(f"Step {step}" for step in steps.values())} <= set(report(tmp_path / "0").texts)


@pytest.mark.parametrize("steps", [30, 400])
def test_noise_and_a_healthy_run_are_no_symptom(tmp_path, steps):
    for seed in range(20):
        rng = random.Random(seed)
        metrics = {
            "entropy": lambda step, rng=rng: 0.8 - 0.4 * step / steps + rng.gauss(0, 0.05),
            "truncated": lambda step, rng=rng: sum(rng.random() < 0.3 for _ in range(16)) / 16,
            "eval/held": lambda step, rng=rng: None if step % 2 else sum(rng.random() < 0.3 for _ in range(30)) / 30,
        }
        assert found(tmp_path, seed, steps, **metrics) == [], seed


def test_each_agents_prompt_is_shown_and_an_evaluation_alone_has_samples(tmp_path, report):
    folder = make_output(tmp_path / "job", steps=0)
    team = [Sample(prompt=f"to the {role}", response=f"by the {role}", tokens=[1]) for role in ("solver", "judge")]
    team[0].reward, team[1].reward = 0, 1
    Output(folder).rollouts.mkdir()
    write_rollouts(Output(folder).rollouts_of(0, "aime"), 0, [[list(map(sequence_of, team))]], True)
    shown = [
        text for text in section(report(folder), "<summary>Step 0") if " the solver" in text or " the judge" in text
    ]
    assert shown == ["to the solver", "by the solver", "to the judge", "by the judge"]
