"""Rules on `rollout.tools` and `rollout.agent`."""

from vime.spec.models import Job
from vime.spec.models.rewards import FROM_AGENT
from vime.spec.models.rollout import Rollout
from vime.spec.rules.base import Problems, error, rule, warning


@rule("error")
def episode_conflict(job: Job) -> Problems:
    """The spec gives two ways to make an episode, or an agent that cannot be started.

    Set only one of `rollout.generate`, `rollout.tools` and `rollout.agent`. An agent is either a function or a
    command, and brings its own tools and its own loop.

    Fails: rollout.agent={function: my.run}; rollout.tools=[my.search]
    Passes: rollout.agent={function: my.run}; rollout.max_response_tokens=512
    """
    rollout, agent = job.rollout, job.rollout.agent
    keys = [f"rollout.{name}" for name in ("tools", "agent", "generate") if getattr(rollout, name)]
    if len(keys) > 1 and not str(rollout.generate).startswith("vime.rehearsal."):  # its function wraps the others
        yield error(keys, f"{' and '.join(keys)} each decide how an episode is made", "keep one")
    if agent and bool(agent.function) == bool(agent.command):
        has = "both a function and a command" if agent.function else "neither a function nor a command"
        yield error("rollout.agent", f"rollout.agent has {has}", "give one of them")
    elif agent and agent.command and len(agent.command) == 1 and " " in agent.command[0].rpartition("/")[2]:
        message = "rollout.agent.command is one word, and no shell splits it"
        yield error("rollout.agent.command", message, "separate its words with commas, as in [python, agent.py]")
    for index, name in enumerate(rollout.tool_names):
        if name in rollout.tool_names[:index]:
            yield error(f"rollout.tools.{index}", f"two tools are named {name}", "rename or remove one")


@rule("error", after=[episode_conflict])
def conversation_setting(job: Job) -> Problems:
    """A setting does not apply to tools or an agent, or it needs them and the job has none.

    Tools and agents format every turn with the chat template, so it cannot be turned off. A command agent gets only
    the row and builds its own prompt, so `prompt_suffix` does not reach it. `max_turns` needs tools, and the reward
    `agent` needs an agent.

    Fails: rollout.max_turns=4
    Passes: rollout.max_turns=4; rollout.tools=[my.search]; rollout.max_response_tokens=512
    """
    rollout, template = job.rollout, job.data.chat_template
    if rollout.max_turns != Rollout.model_fields["max_turns"].default and not rollout.tools:
        fix = "limit the turns in your own loop" if rollout.is_multi_turn else "add rollout.tools"
        yield error("rollout.max_turns", "rollout.max_turns limits only rollout.tools", f"remove it, or {fix}")
    for key, reward in job.rewards.items():
        if reward == FROM_AGENT and not rollout.agent:
            yield error(key, "the reward `agent` needs an agent that returns one", "set rollout.agent")
        elif reward == FROM_AGENT and key not in {"reward", *(f"{rows}.reward" for rows in job.all_rows)}:
            yield error(key, "an agent's reward cannot be combined with others", "combine them in the agent")
    if rollout.has_conversations and template is False:
        yield error("data.chat_template", "tools and agents need the chat template", "remove data.chat_template")
    for name in ("continue_final_message", "add_generation_prompt", "tools"):
        if rollout.has_conversations and isinstance(template, dict) and name in template:
            yield error(f"data.chat_template.{name}", f"each call of the model decides {name}", "remove it")
    for key, rows in job.all_rows.items() if rollout.agent and rollout.agent.command else ():
        if rows.prompt_suffix:
            keys = [f"{key}.prompt_suffix", "data.prompt_suffix"]
            yield error(keys, "a command gets the row without prompt_suffix", "remove it, and add it in the agent")
            break


@rule("warning", after=[conversation_setting])
def short_context(job: Job) -> Problems:
    """The context has room for only one long reply.

    With tools or an agent, `max_response_tokens` limits one call, and `max_context_tokens` a whole conversation with
    its tool results. The default context is one prompt and one response.

    Fails: rollout.tools=[my.search]; rollout.max_response_tokens=2048
    Passes: rollout.tools=[my.search]; rollout.max_response_tokens=1024; rollout.max_context_tokens=3072
    """
    context, response = job.rollout.max_context_tokens, job.rollout.max_response_tokens
    if job.rollout.has_conversations and context < 2 * response:
        yield warning(
            ["rollout.max_context_tokens", "rollout.max_response_tokens", "rollout.tools", "rollout.agent"],
            f"one reply may take {response:,} of a conversation's {context:,} tokens",
            "raise rollout.max_context_tokens, or lower rollout.max_response_tokens",
        )


@rule("warning")
def late_timeout(job: Job) -> Problems:
    """An agent that hangs would fail the job, instead of getting the reward in `on_error`.

    `stall_timeout` would end the job before the agent's `timeout` ends the episode.

    Fails: rollout.agent={function: my.run, on_error: 0, timeout: 7200}; rollout.max_response_tokens=512
    Passes: rollout.agent={function: my.run, on_error: 0, timeout: 600}; rollout.max_response_tokens=512
    """
    if (agent := job.rollout.agent) and agent.on_error != "fail" and agent.timeout >= job.stall_timeout:
        yield warning(
            ["rollout.agent.timeout", "stall_timeout"],
            f"the agent may take {agent.timeout:g} s, and the job stalls after {job.stall_timeout}",
            "lower rollout.agent.timeout, or raise stall_timeout",
        )
