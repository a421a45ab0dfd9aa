import json
import math
import os
import random
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest

from tests.support.specs import make_job_file
from vime.cli.main import main
from vime.runtime.output.report import charts
from vime.spec.job_file import JobFile
from vime.spec.loading.loader import load

MARKUP = '</pre><script>document.title = "ran"</script><img src="x" onerror="document.title = 1"> &amp; 答案'


def make_output(folder, steps=12, changes=None, status=None, sample=None, seed=0, **metrics):
    noise = random.Random(seed).random
    lines = [{"step": 0, "eval/aime": 0.125}]
    for step in range(1, steps + 1):
        line = {"step": step, "reward": 0.2 + 0.6 * step / steps + noise() / 10, "loss": noise() / 50 - 0.01}
        line |= {"response_tokens": 900 + 400 * noise(), "logprob_gap": 0.01 + noise() / 100, "kl": 0.0}
        line |= {"rollout_seconds": 6, "train_seconds": 3, "sync_seconds": 1, "step_seconds": 10}
        if step % 4 == 0:
            line |= {"eval/aime": 0.125 + step / steps / 2, "eval_seconds": 8, "step_seconds": 18}
        lines.append(line | {name: value(step) for name, value in metrics.items()})
    (folder / "samples").mkdir(parents=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (folder / "status.json").write_text(json.dumps({"state": "succeeded", "steps": steps} | (status or {})))
    (folder / "job.json").write_text(make_job_file(changes).to_json())
    for step in range(1, steps + 1):
        row = {
            "prompt": "1 + 1?",
            "response": f"said at {step}",
            "label": 2,
            "reward": 1.0,
            "status": "completed",
        }
        (folder / f"samples/step-{step}.jsonl").write_text(json.dumps(row | (sample or {})) + "\n")
    return folder


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.html, self.tags, self.texts = html, [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts += [text.strip()] if text.strip() else []

    def chart(self, title):
        return Page(re.search(rf'<svg[^>]*aria-label="{title},.*?</figure>', self.html, re.DOTALL)[0])

    def places(self, tag):
        lists = (attributes["points"].split() for name, attributes in self.tags if name == tag)
        return [[tuple(map(float, place.split(","))) for place in places] for places in lists]


@pytest.fixture
def report(tmp_path):
    def write(*outputs):
        assert main(["report", *map(str, outputs), "-o", str(tmp_path / "report.html")]) == 0
        return Page((tmp_path / "report.html").read_text(encoding="utf-8"))

    return write


def test_a_page_has_every_curve_and_refers_to_nothing_outside(tmp_path, report):
    page = report(make_output(tmp_path / "job"))
    for title in ("Reward", "Loss", "Response length", "Log-probability gap"):
        assert [len(line) for line in page.chart(title).places("polyline")] == [12]
    assert "step 0\njob: 0.125" in page.chart("Evaluation: aime").texts
    assert "KL" not in page.texts
    links = [value for _, attributes in page.tags for name, value in attributes.items() if name in ("src", "href")]
    assert all(link.startswith("#") for link in links)
    assert not re.search(r"<script|url\(|@import", page.html)


def test_a_curve_is_drawn_where_its_axis_says(tmp_path, report):
    chart = report(make_output(tmp_path / "job", steps=2, reward=lambda step: step / 2 - 0.5)).chart("Reward")
    middle = (charts.LEFT + charts.RIGHT) / 2
    assert chart.places("polyline") == [[(middle, charts.BOTTOM), (charts.RIGHT, charts.TOP)]]
    assert chart.texts[:9] == ["0", "0.1", "0.2", "0.3", "0.4", "0.5", "0", "1", "2"]


def test_a_steps_time_is_split_into_its_phases(tmp_path, report):
    texts = report(make_output(tmp_path / "job")).chart("job").texts
    assert "step 4\nrollout: 6 s\ntrain: 3 s\nsync: 1 s\neval: 8 s" in texts
    assert texts[-12:] == [
        "rollout",
        "6 s",
        "50%",
        "train",
        "3 s",
        "25%",
        "sync",
        "1 s",
        "8%",
        "eval",
        "2 s",
        "17%",
    ]


def test_runs_share_charts_and_their_differences_are_listed(tmp_path, report):
    secret = {"reward": {"url": "http://user:hunter2@scorer/"}, "env": {"NOTE": "hunter2"}, "seed": 7}
    page = report(make_output(tmp_path / "a/job"), make_output(tmp_path / "b/job", 8, secret))
    assert [len(line) for line in page.chart("Reward").places("polyline")] == [12, 8]
    assert {"a/job", "b/job"} < set(page.texts)
    assert '<tr class="differs"><td>seed</td><td>1234</td><td>7</td>' in page.html
    assert "a URL" in page.texts
    assert "hunter2" not in page.html


def test_the_algorithm_is_named_and_its_own_figures_are_drawn(tmp_path, report):
    titles = {
        "filtered_groups": "Filtered groups",
        "length_penalty": "Length penalty",
        "clip_fraction": "Clipped",
        "clip_fraction_high": "Clipped above",
        "dual_clip_fraction": "Dual clipped",
        "correction_weight": "Correction weight",
        "correction_clip_fraction": "Correction limited",
    }
    metrics = {name: lambda step, at=at: at / 16 for at, name in enumerate(titles, 1)}
    changes = {"algorithm": {"name": "dapo", "dual_clip": 10, "correction": True}}
    page = report(make_output(tmp_path / "dapo", changes=changes, clip_fraction_low=lambda step: 0, **metrics))
    assert [page.chart(title).texts[-1] for title in titles.values()] == [charts.figure(n / 16) for n in range(1, 8)]
    assert page.chart("Clipped below").texts[-1] == "0"
    at = page.texts.index("Algorithm")
    assert page.texts[at + 1 : at + 3] == ["dapo", "ppo loss, dual clip, correction, dynamic sampling, overlong"]

    never_clipped = dict.fromkeys(("clip_fraction", "clip_fraction_low", "clip_fraction_high"), lambda step: 0)
    assert not {*titles.values(), "Clipped below"} & set(report(make_output(tmp_path / "grpo", **never_clipped)).texts)


def differing_settings(page):
    rows = re.findall(r'<tr class="differs"><td>(.*?)</td><td>(.*?)</td><td>(.*?)</td>', page.html)
    return {key: values for key, *values in rows}


def test_a_part_that_only_one_run_has_is_shown_as_on(tmp_path, report):
    changes = {"algorithm": {"dynamic_sampling": True, "advantage": {"function": "my.rank"}}, "rollout.stop": "Q:"}
    assert differing_settings(report(make_output(tmp_path / "a"), make_output(tmp_path / "b", changes=changes))) == {
        "algorithm.advantage": ["normalized", "my.rank"],
        "algorithm.dynamic_sampling": ["false", "true"],
        "algorithm.dynamic_sampling.max_rounds": ["–", "10"],
        "rollout.stop": ["[]", "[&#34;Q:&#34;]"],
    }


@pytest.mark.parametrize("name", ["fsdp", "overlap"])
def test_a_released_run_does_not_differ_from_a_new_one_of_its_spec(tmp_path, report, name):
    released = Path(__file__).parents[1] / "stored/52ffd45/jobs"
    new = make_output(tmp_path / "new")
    (new / "job.json").write_text(JobFile.of(load(released / f"{name}.yaml").job).to_json())
    page = report(shutil.copytree(released / "runs" / name, tmp_path / "old"), new)
    assert differing_settings(page) == {}
    assert "<td>algorithm.policy_loss</td><td>ppo</td><td>ppo</td>" in page.html


def test_the_settings_of_a_later_version_are_shown_as_stored(tmp_path, report):
    path = make_output(tmp_path / "job") / "job.json"
    path.write_text(path.read_text().replace('"version": 1,', '"version": 1, "later_key": 2,'))
    assert "later_key" in path.read_text()
    assert "<td>algorithm.name</td><td>grpo</td>" in report(path.parent).html


def test_a_long_run_makes_a_small_page_that_still_shows_a_spike(tmp_path, report):
    page = report(make_output(tmp_path / "job", 3000, loss=lambda step: 10 * (step == 1234)))
    assert len(page.html) < 200_000
    [band] = page.chart("Loss").places("polygon")
    assert min(y for _, y in band) == charts.TOP
    said = [text for text in page.texts if text.startswith("said at")]
    assert (len(said), said[0], said[-1]) == (8, "said at 3000", "said at 1")


@pytest.mark.parametrize("value", [None, math.nan, 0, -3, 1e-12, 2.5e15])
def test_any_figure_is_drawn_inside_its_chart_or_left_out(tmp_path, report, value):
    names = ("reward", "logprob_gap", "step_seconds", "peak_memory_bytes", "eval/aime")
    page = report(make_output(tmp_path / "job", **dict.fromkeys(names, lambda step: value)))
    assert ("Log-probability gap" in page.texts) == (value is not None and not math.isnan(value))
    assert all(charts.TOP <= y <= charts.BOTTOM for line in page.places("polyline") for _, y in line)


def test_a_run_in_progress_is_reported_up_to_its_last_whole_line(tmp_path, report):
    output = make_output(tmp_path / "job", steps=0, status={"state": "running", "steps": 200})
    with open(output / "metrics.jsonl", "a") as file:
        file.write('{"step": 1, "rew')
    assert {"running", "of 200", "Evaluation: aime", "No step has finished yet."} < set(report(output).texts)


STRAY_LINES = [b"Killed", b"[1]", b"{}", b'{"step": "2"}', b'{"step": 1e999}', b"\0" * 50, b"\xff\xfe", b"[" * 10**5]


@pytest.mark.parametrize("stray", STRAY_LINES, ids=range(len(STRAY_LINES)))
def test_a_stray_line_of_metrics_is_named_and_the_others_are_shown(tmp_path, report, capsys, stray):
    metrics = make_output(tmp_path / "job", reward=lambda step: step) / "metrics.jsonl"
    lines = metrics.read_bytes().splitlines()
    metrics.write_bytes(b"\n".join([*lines[:3], stray, *lines[3:]]))
    problem, page = f"{metrics}: line 4 could not be read", report(metrics.parent)
    assert [len(line) for line in page.chart("Reward").places("polyline")] == [12]
    assert problem in page.texts
    assert problem in capsys.readouterr().err
    assert main(["status", str(metrics.parent)]) == 0
    assert re.search(rf"reward +10.000, over the last 5 .*warning +{problem}", capsys.readouterr().out, re.DOTALL)


def test_metrics_that_an_editor_saved_give_the_same_page(tmp_path, report):
    metrics = make_output(tmp_path / "job") / "metrics.jsonl"
    clean = report(metrics.parent).html
    metrics.write_bytes(b"\xef\xbb\xbf" + metrics.read_bytes().replace(b"\n", b"\r\n\r\n").rstrip())
    assert report(metrics.parent).html == clean


@pytest.mark.parametrize("value", [None, "high", [1], 10**400])
def test_status_leaves_out_a_figure_that_is_no_number(tmp_path, capsys, value):
    output = make_output(tmp_path / "job", reward=lambda step: value if step > 2 else 1)
    assert main(["status", str(output)]) == 0
    assert "1.000, over the last 2 steps" in capsys.readouterr().out


def test_other_files_that_were_cut_off_are_named_and_the_rest_is_shown(tmp_path, report, capsys):
    output = make_output(tmp_path / "job", steps=3)
    with open(output / "samples/step-3.jsonl", "a") as file:
        file.write('{"prompt": "1 +')
    for name in ("samples/step-2.jsonl", "status.json", "job.json"):
        os.truncate(output / name, 10)
    assert {
        *("said at 1", "said at 3", "unknown"),
        f"{output}/samples/step-3.jsonl: line 2 could not be read",
        f"{output}/samples/step-2.jsonl: line 1 could not be read",
        f"{output}/status.json could not be read",
        f"{output}/job.json could not be read",
    } <= set(report(output).texts)
    assert main(["status", str(output)]) == 0
    assert re.search("unknown.*3 of .*status.json could not be read", capsys.readouterr().out, re.DOTALL)


def test_changes_at_a_resume_are_shown_with_their_steps(tmp_path, report, capsys):
    changes = [
        "after step 4, train.optimizer.lr: 0.001 -> 0.005",
        "after step 8, train.optimizer.lr: 0.005 -> 0.002",
        "after step 8, new code in the module hooks",
    ]
    output = make_output(tmp_path / "job", status={"changes": changes})
    texts = report(output).texts
    assert texts[texts.index("train.optimizer.lr") + 1] == "0.001, then 0.005 after step 4, then 0.002 after step 8"
    assert {f"Changed {change}" for change in changes} < set(texts)
    assert main(["status", str(output)]) == 0
    assert re.findall("changed +(.*)", capsys.readouterr().out) == changes


def test_restarts_are_shown_with_their_causes(tmp_path, report):
    restart = "1 of 3, after step 5: b has been silent for 30 s"
    assert f"Restart {restart}" in report(make_output(tmp_path / "job", status={"restarts": [restart]})).texts


def test_a_page_holds_no_free_form_value(tmp_path, report):
    def run(name):
        changes = {"rollout.generate": "my.agent", "rollout.generate_args": {"judge": {"login": name}, "turns": 3}}
        status = {"changes": [f'after step 4, rollout.generate_args.door: "{name} -> 1" -> "{name}"']}
        return make_output(tmp_path / name[-1], changes=changes, status=status)

    page = report(run("open-sesame-a"), run("open-sesame-b"))
    assert "rollout.generate_args.door" in page.texts
    assert "sesame" not in page.html


def test_a_sample_that_utf8_cannot_hold_is_still_shown(tmp_path, report):
    assert "a\\ud83d\u2028b" in report(make_output(tmp_path / "job", sample={"response": "a\ud83d\u2028b"})).texts


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (None, "is not a folder"),
        ({}, "holds no metrics.jsonl"),
        ({"job/metrics.jsonl": ""}, "did you mean"),
        ({"status.json": '{"state": "failed", "reason": "no such model"}'}, "failed: no such model"),
        ({"metrics.jsonl": "{\n"}, "line 1 could not be read, and it holds no step"),
        ({"metrics.jsonl": "[1]\n"}, "line 1 could not be read, and it holds no step"),
    ],
)
def test_an_output_that_cannot_be_reported_is_refused_with_the_cause(tmp_path, capsys, files, said):
    if files is not None:
        (tmp_path / "out").mkdir()
    for name, text in (files or {}).items():
        (tmp_path / "out" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "out" / name).write_text(text)
    assert main(["report", str(tmp_path / "out"), "-o", str(tmp_path / "report.html")]) == 1
    assert said in capsys.readouterr().err
    assert not (tmp_path / "report.html").exists()


def test_a_report_needs_no_extra(tmp_path):
    absent = dict.fromkeys(["torch", "ray", "transformers", "numpy", "aiohttp", "tqdm"])
    code = f"import sys; sys.modules.update({absent}); from vime.cli.main import main; sys.exit(main())"
    subprocess.run([sys.executable, "-c", code, "report", make_output(tmp_path / "job")], cwd=tmp_path, check=True)
    assert "Reward" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.heavy
def test_in_a_browser_a_samples_markup_stays_text(tmp_path, report):
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert browser, "this test needs chromium on PATH"
    sample, status = (
        dict.fromkeys(("prompt", "response", "label"), MARKUP),
        {"state": "failed", "reason": MARKUP},
    )
    html = report(make_output(tmp_path / "job", 1, {"model.path": MARKUP}, status, sample)).html
    # The policy alone would stop a script, so it is taken away: the escaping must be enough.
    html, num_policies = re.subn(r'<meta http-equiv="Content-Security-Policy"[^>]*>', "", html)
    (tmp_path / "bare.html").write_text(html, encoding="utf-8")
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-sync",
        "--dump-dom",
    ]
    flags += ["--disable-background-networking", "--disable-component-update", "--no-proxy-server"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    shown = subprocess.run([browser, *flags, (tmp_path / "bare.html").as_uri()], capture_output=True, check=True)
    page = Page(shown.stdout.decode())
    assert num_policies == 1
    assert page.texts[0] == "job · vime"
    assert not {"script", "img"} & {tag for tag, _ in page.tags}
    assert sum(text.endswith(MARKUP) for text in page.texts) == 5
