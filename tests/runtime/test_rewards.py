"""The built-in rewards, on answers as models write them. The verdicts are model-labelled."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from decimal import Decimal
from pathlib import Path

import pytest

from vime.runtime.rewards import pool, scorers
from vime.runtime.rewards.build import Scorers
from vime.runtime.sample import Sample
from vime.runtime.system.processes import descendants, is_alive

ENDLESS = "9^{9^{9^{9}}}"
MATH = [
    # Fractions
    (r"\boxed{\frac{1}{2}}", "1/2", 1),
    (r"\boxed{\dfrac12}", 0.5, 1),
    (r"\boxed{0.75}", r"\frac{3}{4}", 1),
    (r"\boxed{\frac{2}{4}}", r"$\frac{1}{2}$", 1),
    (r"\boxed{1\frac{1}{2}}", "1.5", 1),
    (r"\boxed{\frac{2}{1}}", "1/2", 0),
    (r"\boxed{0.33}", r"\frac{1}{3}", 0),
    # Nested braces
    (r"So $\boxed{\frac{\sqrt{2}}{2}}$.", r"\frac{1}{\sqrt{2}}", 1),
    (r"\boxed{2^{2^{3}}}", "256", 1),
    (r"\boxed{\{1, 2\}}", r"\{2,1\}", 1),
    (r"\boxed{\left( 3, \frac{\pi}{2} \right)}", r"(3,\frac{\pi}{2})", 1),
    (r"\boxed{(2, 1)}", "(1,2)", 0),
    (r"\boxed{x^{2}+2x+1}", "(x+1)^2", 1),
    (r"\boxed{\text{Evelyn}}", "Evelyn", 1),
    (r"\boxed{\textbf{(C)}}", "C", 1),
    (r"\boxed{x = 5}", "5", 1),
    # Units
    (r"\boxed{12 \text{ cm}}", "12", 1),
    (r"\boxed{12\,\text{cm}^2}", "12", 1),
    (r"\boxed{90^\circ}", "90", 1),
    (r"\boxed{\$18}", "18", 1),
    (r"\boxed{25\%}", "25", 1),
    (r"\boxed{5 dollars}", 5, 1),
    (r"\boxed{25\%}", "0.25", 1),
    (r"\boxed{5 million}", 5, 0),
    (r"\boxed{13 \text{ cm}}", "12", 0),
    # Negatives
    (r"\boxed{-3}", -3, 1),
    (r"\boxed{−3}", "-3", 1),
    (r"\boxed{3}", "-3", 0),
    (r"\boxed{-\frac{1}{2}}", r"\frac{-1}{2}", 1),
    # Thousands separators
    (r"\boxed{1,000}", "1000", 1),
    (r"\boxed{1{,}234{,}567}", 1234567, 1),
    (r"\boxed{10\,000}", "10,000", 1),
    (r"\boxed{10000}", r"10,\!000", 1),
    (r"\boxed{\$1,250.50}", "1250.5", 1),
    (r"\boxed{1,2}", "12", 0),
    # The label 0, and other labels that are numbers
    (r"\boxed{0}", 0, 1),
    (r"\boxed{0}", "0", 1),
    (r"\boxed{0.0}", 0.0, 1),
    (r"\boxed{1}", 0, 0),
    (r"\boxed{}", 0, 0),
    ("no answer", 0, 0),
    (r"\boxed{72}", 72.0, 1),
    (r"\boxed{25}", "025", 1),
    (r"\boxed{0.00001}", 1e-05, 1),
    (r"\boxed{2.5}", Decimal("2.50"), 1),
    (r"\boxed{12345678901234567891}", 12345678901234567890, 0),
    # Labels that are worked solutions
    (r"\boxed{72}", "48 + 24 = <<48+24=72>>72\n#### 72", 1),
    (r"\boxed{7}", r"Adding 3 gives $\boxed{7}$.", 1),
    # One of each kind of test_grading.py, through the pool
    (r"\boxed{3\times10^{-19}}", r"1.6\times10^{-19}", 0),
    (r"\boxed{3t}", "3", 0),
    (r"\boxed{（1，2）}", "(1,2)", 1),
    (r"\boxed{\frac{1}{0}+\begin{pmatrix}1\end{pmatrix}}", "1", 0),
    # Which box counts
    (r"\boxed{1}, no: \boxed{2}", "2", 1),
    (r"\boxed{2}, no: \boxed{1}", "2", 0),
    (r"\boxed{2}, no: \boxed{\frac{1", "2", 0),
    (r"$\boxed 5$", "5", 1),
    (r"\boxed{1, 2, 3}", "3", 0),
    (r"\boxed{4 \text{ or } 5}", "5", 0),
    (r"\boxed{?? $5$ ??}", "5", 0),
    ("The answer is 2.", "2", 0),
    (r"<think>Perhaps \boxed{2}, but let me", "2", 1),
]
OTHERS = [
    ("deepscaler", r"<think>Perhaps \boxed{2}, but let me", "2", 0),
    ("deepscaler", r"<think>\boxed{2}</think>It is two.", "2", 0),
    ("deepscaler", r"<think>\boxed{2}</think>\boxed{3}", "2", 0),
    ("deepscaler", r"\boxed{2}", "2", 0),
    ("deepscaler", r"Hm. ###Response \boxed{2}", "2", 1),
    ("dapo", "So.\nAnswer: 34", "34", 1),
    ("dapo", "Answer: 1\n**Answer:** $1,200$.", 1200, 1),
    ("dapo", r"Answer: \boxed{-7}", "-7", 1),
    ("dapo", "**Answer**: 0", 0, 1),
    ("dapo", "Answer:\n1/2", 0.5, 1),
    ("dapo", "Answer: 0", 0.5, 0),
    ("dapo", r"\boxed{34}", "34", 0),
    ("dapo", "<think>Answer: 34\n" + "Wait. " * 60, "34", 0),
    ("gsm8k", "48 + 24\n#### 72", "Half is <<48/2=24>>24.\n#### 72", 1),
    ("gsm8k", "#### $1,080.00 in all", "#### 1,080", 1),
    ("gsm8k", "#### -3", -3, 1),
    ("gsm8k", "#### 3", -3, 0),
    ("gsm8k", "#### 0", 0, 1),
    ("gsm8k", "#### 1/2", 1, 0),
    ("gsm8k", "#### 2. Add them\n\\boxed{72 \\text{ clips}}", "72", 1),
    ("gsm8k", "It is 72", "72", 0),
    ("last_number", "3 + 4 = 7.", 7, 1),
    ("last_number", "9-2", "2", 1),
    ("last_number", "it is -2", "2", 0),
    ("last_number", "1,234.50", 1234.5, 1),
    ("last_number", "0.00001", 1e-05, 1),
    ("last_number", "none", 0, 0),
    # Dressing around an answer, and what follows it
    ("dapo", "Work.\n### Final Answer:\n\n$$\n\\boxed{58}\n$$", "58", 1),
    ("dapo", "**Answer:**\n\\[\n\\frac{1}{2}\n\\]", 0.5, 1),
    ("dapo", "Answer:\n```text\n58\n```", "58", 1),
    ("dapo", "Answer: `58`", "58", 1),
    ("dapo", "__Answer__: _58_", "58", 1),
    ("dapo", "Answer: \\(-58\\).", "58", 0),
    ("dapo", "Answer:\n- 58", "58", 0),
    ("dapo", "\\[ \\text{Answer: } 58 \\]", "58", 1),
    ("dapo", "\\boxed{\\text{Answer: 58}}", "58", 1),
    ("dapo", "Answer: (1, 2)", "(1,2)", 1),
    ("dapo", "Answer: 42\n" + "That agrees with the check above. " * 40, "42", 1),
    ("dapo", "<think>Hm.</think>Answer: 42. " + "That agrees. " * 40, "42", 1),
    ("dapo", "Answer: 42. Or it is 43.", "42", 0),
    ("dapo", "Answer: 42. Or so I thought, but that is wrong.", "42", 0),
    ("dapo", "Answer: 42\n" + "Wait. " * 60 + "\\boxed{43}", "42", 0),
    ("dapo", "<think>Answer: 42\n" + "Wait. " * 60 + "</think>I give up.", "42", 0),
    ("gsm8k", "#### 1{,}000", "1000", 1),
    ("gsm8k", "#### 1{,}000", "1", 0),
    ("gsm8k", "#### \\(\\$10,\\!080\\)", "10080", 1),
    ("gsm8k", "#### `72`", "72", 1),
    ("gsm8k", "#### ７２个", "72", 1),
    ("gsm8k", "#### 72 clips in 2 months", "72", 1),
    ("gsm8k", "#### \\frac{1}{2}", 0.5, 1),
    ("last_number", "It is 10,\\!080.", "10{,}080", 1),
    ("last_number", "It is −$5", "-5", 1),
    ("last_number", "It is 4.5 \\times 10^{33}", "4.5e33", 1),
    ("last_number", "The sum of 3 and 4: __7__", 7, 1),
    ("last_number", "The sum of 3 and 4: 7", 7, 1),
    ("last_number", "12 cm²", 12, 1),
    ("last_number", "$90^\\circ$", 90, 1),
    ("last_number", "共９页", "9页", 1),
    ("last_number", "42", "The answer is 42.", 1),
    ("last_number", "72", "48 + 24 = 72\n#### 72", 1),
    # A part of a value is not the value
    *(("gsm8k", f"#### {text}", 5, 0) for text in ("5^{2}", "5²", "5 million", "5t", "5 or 6", "5, 6", "5:30", "5e3")),
    *(("last_number", text, 10, 0) for text in ("2^{10}", "2¹⁰", "1/10", r"\frac{1}{10}", r"\sqrt{10}", r"10\pi")),
    *(("gsm8k", f"#### {text}", 5, 0) for text in ("5½", "5–7", "5; 6", "5 (or 6)", "5 apples or maybe 6")),
    *(("last_number", text, 5, 0) for text in ("5½", r"\pi/5", "x/5", "It is –5", "x = - 5", r"\boxed{- 5}")),
    *(("last_number", text, -5, 1) for text in ("It is –5", "x = - 5")),
    *(("last_number", text, 5, 1) for text in ("9 - 5", "It is:\n- 5", "pages 3–5")),
    # A heading is not the answer
    ("gsm8k", "#### 3. Add them\nThat makes 7", 3, 0),
    ("gsm8k", "#### 3. That is all.\n", 3, 1),
    ("gsm8k", "#### 3.\nThat is all.", 3, 1),
    ("last_number", "It is 80", "10,\\!080", 0),
    ("last_number", "It is 10,\\!080", "80", 0),
    ("exact", " yes\n", "yes", 1),
    ("exact", "Yes", "yes", 0),
    ("exact", "7", 7.0, 1),
    ("exact", "07", "7", 0),
]


@pytest.fixture(scope="module", autouse=True)
def closed_pool():
    yield
    asyncio.run(pool.close_shared_pool())


def score(reward, response, label):
    return asyncio.run(Scorers(None).of(reward).score("row 1", None, Sample(response=response, label=label))).reward


@pytest.mark.parametrize(("response", "label", "expected"), MATH)
def test_math_and_deepscaler_read_the_last_box(response, label, expected):
    assert score("math", response, label) == expected
    assert score("deepscaler", f"<think>Hm.</think>{response}", label) == expected


@pytest.mark.parametrize(("reward", "response", "label", "expected"), OTHERS)
def test_each_reward_reads_its_own_format(reward, response, label, expected):
    assert score(reward, response, label) == expected


@pytest.mark.parametrize(
    ("reward", "label", "problem"),
    [
        ("math", " ", "is empty"),
        ("math", "So.\n####", "is empty"),
        ("math", float("nan"), "not a finite number"),
        ("math", ["3"], "add .0 to label_key"),
        ("math", '["3"]', "add .0 to label_key"),
        (
            "math",
            "First add the two numbers together.\nThen halve the sum and take three away",
            "worked solution",
        ),
        ("dapo", {"ground_truth": "3"}, "such as .ground_truth"),
        ("gsm8k", "x+1", "not a plain number"),
        ("last_number", "seven", "not a plain number"),
        ("exact", b"3", "neither text nor a number"),
    ],
)
def test_a_label_that_could_never_score_is_named(reward, label, problem):
    assert problem in scorers.SCORERS[reward].label_problem(label)


@pytest.mark.parametrize("reward", ["gsm8k", "last_number"])
@pytest.mark.parametrize(
    "label",
    ["1/2", "2^{10}", "2²", r"\sqrt{2}", r"2\pi", "3t", "5!", "5 million", "3:15", "1011_2", "x<8", "(1,2)", "1,5"],
)
def test_a_label_is_never_read_by_some_of_its_digits(reward, label):
    assert "is not a plain number" in scorers.SCORERS[reward].label_problem(label)


@pytest.mark.parametrize("reward", ["math", "deepscaler", "dapo", "gsm8k"])
def test_a_reward_knows_whether_a_prompt_asks_for_its_format(reward):
    scorer = scorers.SCORERS[reward]
    assert not scorer.is_asked_for("What is 1 + 1?")
    assert scorer.is_asked_for("What is 1 + 1?" + scorer.suffix)


def test_an_endless_comparison_scores_0_aloud_and_its_process_is_replaced(monkeypatch, caplog):
    small = pool.ComparisonPool(1, cpu_seconds=0.5)
    monkeypatch.setattr(scorers, "shared_pool", lambda: small)
    before = set(descendants(os.getpid()))
    assert score("math", rf"\boxed{{{ENDLESS}}}", "2") == 0
    assert "ran out of time, so it scores 0" in caplog.text
    assert score("math", r"\boxed{4/2}", "2") == 1
    (worker,) = set(descendants(os.getpid())) - before
    assert "torch" not in Path(f"/proc/{worker}/maps").read_text()

    monkeypatch.setattr(pool, "WALL_SECONDS", 0.2)
    os.kill(worker, signal.SIGSTOP)
    assert score("math", r"\boxed{4/2}", "2") == 0
    assert not is_alive(worker)
    small.close()


def test_a_busy_process_dies_with_the_driver():
    program = (
        "import asyncio; from vime.runtime.rewards.pool import ComparisonPool; "
        "pool = ComparisonPool(1, 600); print(asyncio.run(pool.are_equal('1/2', '0.5')), flush=True); "
        f"asyncio.run(pool.are_equal('2', {ENDLESS!r}))"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as driver:
        assert driver.stdout.readline() == b"True\n"
        (worker,) = descendants(driver.pid)
        time.sleep(0.2)
        driver.kill()
    deadline = time.monotonic() + 20
    while is_alive(worker) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_alive(worker)
