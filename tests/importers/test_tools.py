"""`vime import` on verl's loop over tools."""

import pytest

from tests.support.launch_scripts import VERL
from vime.importers.script import import_script

TURNS = "actor_rollout_ref.rollout.multi_turn"
LENGTHS = "data.max_prompt_length=100 data.max_response_length=900"


@pytest.fixture
def imported(tmp_path):
    def run(words):
        (tmp_path / "job.sh").write_text(f"{VERL} {LENGTHS} {words}\n")
        return import_script(tmp_path / "job.sh", "a2", None, {}, [])

    return run


@pytest.mark.parametrize(
    ("limits", "turns"), [(f"{TURNS}.max_assistant_turns=5 {TURNS}.max_user_turns=2", 3), ("", 1000)]
)
def test_function_tools_are_mapped(imported, limits, turns):
    loop = "actor_rollout_ref.rollout.agent.default_agent_loop=tool_agent"
    draft = imported(
        f"{loop} {TURNS}.enable=True {TURNS}.function_tool_path=/ops/web.py {TURNS}.format=hermes {limits}"
    )
    assert not draft.grouped("unsupported")
    expected = {"python_path": ["/ops"], "rollout.max_turns": turns, "rollout.max_context_tokens": 1000}
    assert draft.settings.items() >= expected.items()
    assert "web.py" in draft.settings["rollout.tools"][0]


@pytest.mark.parametrize(
    ("words", "unsupported"),
    [
        (f"{TURNS}.enable=True {TURNS}.tool_config_path=t.yaml", "tool_config_path"),
        (f"{TURNS}.enable=True {TURNS}.function_tool_path=t.py {TURNS}.max_parallel_calls=2", "max_parallel_calls"),
        (f"{TURNS}.enable=True", "enable"),
        ("actor_rollout_ref.rollout.agent.default_agent_loop=my_agent", "default_agent_loop"),
    ],
)
def test_what_must_be_rewritten_is_unsupported(imported, words, unsupported):
    [[name]] = imported(words).grouped("unsupported").values()
    assert unsupported in name
