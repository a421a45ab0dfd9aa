"""The `rollout` section."""

from typing import Annotated, Literal

from vime.spec.models.base import Section, derived, key, matching
from vime.spec.models.rewards import OnError
from vime.spec.models.values import ANY_CASE, DOTTED_PATH, Arguments, Count, FunctionPath, Text, Texts, TopK, Total

GenerateHook = Annotated[str, matching(f"multi_agent|{DOTTED_PATH}", "multi_agent or my_module.my_function")]

AGENT_PROCESSES_PER_ENGINE, MAX_DEFAULT_AGENT_PROCESSES = 32, 512
VLLM_ONLY_KEYS = ("devices_per_engine", "data_parallel", "memory_fraction", "expert_parallel", "eager")
MAX_CALLS = 1000  # in an episode. It ends a looping agent, since waits for the model do not count as timeout


class Agent(Section):
    function: FunctionPath | None = key(None, "`def run(sample, endpoint)`, plain or async, by its dotted path.")
    command: tuple[Text, ...] | None = key(
        None, "A program and its arguments, as a list. It gets the row on standard input.", min_length=1
    )
    timeout: float = key(
        1800.0, "The time limit of an episode, in seconds. Waiting for the model does not count.", gt=0
    )
    on_error: OnError = key("fail", "The reward of an episode on which the agent fails. fail ends the job.")
    processes: int = derived(
        f"Episodes at once, each in a process on the head. Default: {AGENT_PROCESSES_PER_ENGINE} for each "
        f"data-parallel rank of each engine, and at most {MAX_DEFAULT_AGENT_PROCESSES}.",
        ge=1,
        le=8192,
    )


class Rollout(Section):
    backend: Annotated[Literal["vllm", "transformers"], ANY_CASE] = derived(
        "The engine. Default: vllm; transformers on cpu."
    )
    devices: Count = derived("Devices that generate. Default: all that do not train. If colocated, the trainer's.")
    devices_per_engine: Count = key(
        1,
        "The devices of one engine, over all its data-parallel ranks. They may span nodes, with the same number on "
        "each.",
    )
    data_parallel: Count = key(
        1, "Data-parallel ranks within an engine, which share its experts. Each is tensor-parallel over its devices."
    )
    prompts_per_step: Count = key(32, "Prompts in a step.")
    samples_per_prompt: Count = key(
        8, "Responses to each prompt (the group size). Their rewards are compared with each other."
    )
    max_response_tokens: Count = key(
        2048, "The most tokens in a response. With tools or an agent, in one call of the model."
    )
    max_context_tokens: Total = derived(
        "The most tokens in a prompt and its response together. Default: the sum of their limits, with eval's "
        "response limit if that is higher."
    )
    temperature: float = key(1.0, "The sampling temperature. The trainer divides its logits by it too.", ge=0)
    top_p: float = key(1.0, "The cumulative probability for nucleus (top-p) sampling.", gt=0, le=1)
    top_k: TopK = key(0, "Top-k sampling: sample from this many of the most likely tokens. 0 or -1 turns it off.")
    stop: Texts = key((), "Stop strings, for evaluations too. The response keeps the string that ended it.")
    memory_fraction: float = key(0.6, "The share of a device's memory that vLLM may use.", gt=0, le=1)
    expert_parallel: bool = key(False, "Use expert parallelism within an engine.")
    eager: bool = key(
        True,
        "Run vLLM in eager mode, without graphs. It is the default because graph replay has failed after weight "
        "updates.",
    )
    generate: GenerateHook | None = key(
        None, "A custom generate function: multi_agent, or your function's dotted path. Default: one call of the model."
    )
    generate_args: Arguments = key(
        {}, "Settings for your generate, reward or filter function, which reads them from `args`."
    )
    tools: tuple[FunctionPath, ...] = key((), "Python functions that the model may call, by their dotted paths.")
    max_turns: int = key(8, "With `tools`: the most replies of the model in an episode.", ge=1, le=MAX_CALLS)
    agent: Agent | None = key(None, "An agent that calls the model through an OpenAI-compatible endpoint.")
    engine_args: Arguments = key({}, "More arguments for the engine. An argument that vime derives is refused.")

    @property
    def tensor_parallel(self) -> int:
        """The devices of one data-parallel rank of an engine, which has a scheduler and a KV cache of its own."""
        return max(self.devices_per_engine // self.data_parallel, 1)

    @property
    def has_conversations(self) -> bool:
        return bool(self.tools or self.agent)

    @property
    def is_multi_turn(self) -> bool:
        """Whether an episode may call the model several times, and so fill the whole context."""
        return bool(self.generate) or self.has_conversations

    @property
    def tool_names(self) -> list[str]:
        return [path.rpartition(".")[2] for path in self.tools]

    @property
    def functions(self) -> list[str]:
        """The dotted paths of the user's generate function, agent and tools."""
        return [*filter(None, [self.generate, self.agent.function if self.agent else None]), *self.tools]
