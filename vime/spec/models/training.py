"""The `rollout` and `train` sections."""

from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    WrapValidator,
)

from vime.spec.models.base import Section, derived, expected, key, matching, section
from vime.spec.models.rewards import OnError
from vime.spec.models.values import (
    ANY_CASE,
    DOTTED_PATH,
    MAX_COUNT,
    Arguments,
    Count,
    FunctionPath,
    Text,
    Texts,
    TopK,
    Total,
)

GenerateHook = Annotated[str, matching(f"multi_agent|{DOTTED_PATH}", "multi_agent or my_module.my_function")]

AGENT_PROCESSES_PER_ENGINE, MAX_DEFAULT_AGENT_PROCESSES = 32, 512
MAX_CALLS = 1000  # in an episode. It ends an agent that loops, whose timeout would hardly run


class Agent(Section):
    function: FunctionPath | None = key(None, "`def run(sample, endpoint)`, plain or async, by its dotted path.")
    command: tuple[Text, ...] | None = key(
        None, "A program and its arguments, as a list. It gets the row on standard input.", min_length=1
    )
    timeout: float = key(1800.0, "Seconds for an episode, without the time that it waits for the model.", gt=0)
    on_error: OnError = key("fail", "What an episode scores if the agent fails on it. fail ends the job.")
    processes: int = derived(
        f"Episodes at once, each in a process on the head. Default: {AGENT_PROCESSES_PER_ENGINE} for each engine, "
        f"and at most {MAX_DEFAULT_AGENT_PROCESSES}.",
        ge=1,
        le=8192,
    )


class Rollout(Section):
    backend: Annotated[Literal["vllm", "transformers"], ANY_CASE] = derived(
        "The engine. Default: vllm; transformers on cpu."
    )
    devices: Count = derived("Devices that generate. Default: those that training leaves; colocated, its own.")
    devices_per_engine: Count = key(1, "An engine's tensor parallelism. An engine stays within one node.")
    prompts_per_step: Count = key(32, "Prompts in a step.")
    samples_per_prompt: Count = key(8, "Responses to each prompt, which are compared with each other.")
    max_response_tokens: Count = key(2048, "The longest response. With tools or an agent, that of one call.")
    max_context_tokens: Total = derived(
        "The longest prompt and response together. Default: their sum, with eval's response if it is longer."
    )
    temperature: float = key(1.0, "The sampling temperature. The trainer divides its logits by it too.", ge=0)
    top_p: float = key(1.0, "The cumulative probability for nucleus (top-p) sampling.", gt=0, le=1)
    top_k: TopK = key(0, "Sample among only this many of the likeliest tokens. 0 or -1 is all.")
    stop: Texts = key((), "Texts that end a response, in evaluations too. The response keeps the text.")
    memory_fraction: float = key(0.6, "The share of a device's memory that vLLM may use.", gt=0, le=1)
    expert_parallel: bool = key(False, "Use expert parallelism within an engine.")
    eager: bool = key(True, "Run vLLM without graphs, whose replay has failed after weight updates.")
    generate: GenerateHook | None = key(
        None, "How a sample is made: multi_agent, or a function's dotted path. Default: one call."
    )
    generate_args: Arguments = key({}, "Settings for `generate`, which reads them from `args`.")
    tools: tuple[FunctionPath, ...] = key((), "Python functions that the model may call, by their dotted paths.")
    max_turns: int = key(8, "With `tools`: the most replies of the model in an episode.", ge=1, le=MAX_CALLS)
    agent: Agent | None = key(None, "An agent that calls the model through an OpenAI-compatible endpoint.")
    engine_args: Arguments = key({}, "More arguments for the engine. One that vime derives is refused.")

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
        """Those that make an episode."""
        return [*filter(None, [self.generate, self.agent.function if self.agent else None]), *self.tools]


def _auto_is_unset(value: Any) -> Any:
    return None if isinstance(value, str) and value.lower() == "auto" else value


class Parallel(Section):
    tensor: Count = key(1, "Tensor parallelism: devices that share each layer's matrices.")
    pipeline: Count = key(1, "Pipeline parallelism: stages that the layers are split into.")
    context: Count = key(1, "Context parallelism: devices that share each sequence. With fsdp, this is Ulysses.")
    expert: Count = key(1, "Expert parallelism: devices that the experts are spread over.")
    expert_tensor: Count = key(1, "Devices that share each expert's matrices.")
    sequence: Annotated[
        bool | None, BeforeValidator(_auto_is_unset), WithJsonSchema({"enum": [True, False, "auto"]})
    ] = derived("Sequence parallelism over the tensor ranks. Default: auto, on when tensor > 1.")
    first_stage_layers: Count | None = key(None, "Layers in the first stage. Default: an even share.")
    last_stage_layers: Count | None = key(None, "Layers in the last stage. Default: an even share.")


class Offload(Section):
    optimizer: bool = key(False, "Keep the optimizer's state in host memory; with fsdp, the shards too.")
    parameters: bool = key(False, "Keep the parameters in host memory between uses.")
    reference: bool = key(False, "Keep the reference model in host memory between uses.")


class Optimizer(Section):
    lr: float = key(1e-6, "AdamW's learning rate.", gt=0)
    schedule: Annotated[Literal["constant", "linear", "cosine"], ANY_CASE] = key(
        "constant", "The learning rate after warm-up; linear and cosine fall towards 0 at the job's end."
    )
    warmup_steps: int = key(0, "Steps over which the learning rate rises to lr.", ge=0, le=10**9)
    weight_decay: float = key(0.1, "Applied to matrices, not to norms and biases.", ge=0)
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], ...] = key(
        (0.9, 0.98), "AdamW's two decay rates.", min_length=2, max_length=2
    )
    eps: float = key(1e-8, "Added to AdamW's denominator.", gt=0)
    clip_grad: float = key(1.0, "The largest gradient norm; 0 turns clipping off.", ge=0)


def _steps_ahead(value: Any, validate: ValidatorFunctionWrapHandler) -> bool | int:
    """Validates `train.overlap`. 0 and 1 become false and true, which job.json and checkpoints have always stored."""
    try:
        steps: int = validate(value)
    except ValidationError:
        raise expected(f"true, false or a whole number from 0 to {MAX_COUNT:,}") from None
    return steps if steps > 1 else bool(steps)


Overlap = Annotated[bool | Annotated[int, Field(ge=0, le=MAX_COUNT)], WrapValidator(_steps_ahead)]


class Train(Section):
    backend: Annotated[Literal["megatron", "fsdp"], ANY_CASE] = derived("The trainer. Default: megatron; fsdp on cpu.")
    devices: Count = derived("Devices that train. Default: half of all; colocated, all.")
    steps: int | None = key(
        None, "How long to train. A step is one rollout and its updates. 0 only evaluates.", ge=0, le=MAX_COUNT
    )
    epochs: Count | None = key(None, "How long to train, in passes over the data, instead of steps.")
    samples_per_update: Total = derived("Samples in an optimizer update. Default: all of a step's.")
    max_tokens_per_device: Count = key(8192, "A micro-batch's packing budget. It does not change the result.")
    recompute: Annotated[Literal["full", "selective", "none"], ANY_CASE] = derived(
        "Activation recomputation (checkpointing). Default: full; none on cpu."
    )
    parallel: Parallel = section(Parallel, "How the model is split. With fsdp, only context applies.")
    offload: Offload = section(Offload, "What to keep in host memory.")
    optimizer: Optimizer = section(Optimizer, "AdamW's settings.")
    overlap: Overlap = key(
        False,
        "How many steps generation may run ahead of training: true is 1, false is 0. Decoupled only. "
        "Above 1, a resumed run trains on the same rows but does not repeat the same numbers.",
    )
    fused_kernels: bool = key(True, "On Ascend, use fused kernels for RMSNorm, SwiGLU, RoPE and the experts.")
    backend_args: Arguments = key({}, "More settings for the trainer's own model config.")
