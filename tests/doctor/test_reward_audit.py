"""Doctor's audit of a reward: the label's own answer should score best, and no URL is called."""

import importlib
import itertools
import os
import socket
from contextlib import suppress

import pytest

from tests.support.rollouts import write_rows
from vime.runtime.doctor import reward
from vime.runtime.system.environment import SCRATCH_VARIABLE

NUMBERS = itertools.count()


def open_sockets():
    """This process's sockets, as pairs of a descriptor and the kernel's name for it."""
    found = set()
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            found.add((int(descriptor), os.readlink(f"/proc/self/fd/{descriptor}")))
    return {(descriptor, name) for descriptor, name in found if name.startswith("socket:")}


@pytest.fixture(autouse=True)
def like_a_process_of_its_own(monkeypatch):
    """The audit is skipped in a process that has a connection, and an earlier test's may still be open."""
    earlier, report = open_sockets(), reward._report

    def report_without_them(*args):
        for descriptor, _ in earlier & open_sockets():
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        report(*args)

    monkeypatch.setattr(reward, "_report", report_without_them)
    monkeypatch.setattr(reward, "AUDIT_SECONDS", 100)  # only the test of a hang depends on it, and sets its own


@pytest.fixture
def audit(node):
    write_rows(node.data, [{"prompt": f"{n}+1=", "label": n + 1, "data_source": "sums"} for n in range(20)])

    def run(body, parameters="args, sample", wrap=lambda function: function, **settings):
        name = f"audited_{next(NUMBERS)}"
        (node.folder / f"{name}.py").write_text(f"import os, re, time\ndef score({parameters}):\n    {body}\n")
        importlib.invalidate_caches()  # Python notices a new module only if the folder's time has changed
        changes = {"reward": wrap({"function": f"{name}.score", **settings}), "python_path": [str(node.folder)]}
        assert node.check("hooks", changes) == ""
        return node.check("reward", changes)

    return run


@pytest.mark.parametrize(
    "body",
    [
        "return sample.response == str(sample.label)",
        "return bool(re.search(rf'</think>\\s*<answer>{sample.label}</answer>$', sample.response))",
        "return {'score': 2 * (f'boxed{{{sample.label}}}' in sample.response) - 1 - len(sample.response) / 1e4}",
        "return args.generate(sample)",  # which only a job can try
    ],
)
def test_a_sound_reward_in_any_usual_format_passes(audit, body):
    assert audit(body) == ""


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("return sample.response == sample.label", "on 8 of 8 rows, the label's own answer does not score best"),
        (
            "return sample.response in str(sample.label)",
            "row 1, '1' scores 1, an empty response 1, and a cut-off one 0",
        ),
        ("return 1 if sample.status.value == 'truncated' else sample.response == str(sample.label)", "cut-off one 1"),
        ("return int(sample.response)", "ValueError: invalid literal"),
        ("os._exit(3)", "the reward's process exited with code 3"),
    ],
)
def test_a_faulty_reward_gets_a_warning(audit, body, problem):
    assert (found := audit(body)).startswith("warning: data: ") and problem in found


def test_verls_signature_a_sum_and_worker_processes_are_audited_too(audit):
    verl = "data_source, solution_str, ground_truth, extra_info=None"
    assert audit("return data_source == 'sums' and solution_str == str(ground_truth)", verl) == ""
    assert "does not score best" in audit("return solution_str == ground_truth", verl, timeout=5)

    def outweighing(function):
        return {"sum": {"right": "last_number", "short": function}, "weights": {"short": 5}}

    assert "an empty response 5" in audit("return not sample.response", wrap=outweighing)


def test_a_function_that_hangs_is_ended(audit, monkeypatch):
    monkeypatch.setattr(reward, "AUDIT_SECONDS", 0.2)
    assert "did not score a few samples in 0.2 s" in audit("time.sleep(600)")
    assert audit("time.sleep(600)", timeout=1, on_error=0) == ""


def test_no_url_is_called_by_the_spec_or_by_a_function(audit):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/"
        assert audit("return 0", wrap=lambda function: {"sum": {"form": function, "judge": {"url": url}}}) == ""
        swallowing = f"try: __import__('urllib.request').request.urlopen('{url}', timeout=1)\n    finally: return 0"
        assert audit(swallowing) == ""
        assert audit(f"return os.system('curl -m 1 {url}')") == ""
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_function_whose_module_has_a_connection_is_not_called(audit):
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as open_one:
        assert audit(f"return os.write({open_one.fileno()}, b'a sample')") == ""
        with server.accept()[0] as accepted, pytest.raises(BlockingIOError):
            accepted.recv(1, socket.MSG_DONTWAIT)


def test_a_launch_does_not_call_the_function(audit, node, monkeypatch):
    monkeypatch.setenv(SCRATCH_VARIABLE, str(node.folder))
    assert audit("os._exit(3)") == ""
