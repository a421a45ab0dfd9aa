"""The `train` section."""

from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    WrapValidator,
)

from vime.spec.models.base import Section, derived, expected, key, required, section
from vime.spec.models.values import (
    ANY_CASE,
    MAX_COUNT,
    Arguments,
    Count,
    NonEmptyText,
    Total,
)


def _auto_is_unset(value: Any) -> Any:
    return None if isinstance(value, str) and value.lower() == "auto" else value


class Parallel(Section):
    tensor: Count = key(1, "Tensor parallelism: devices that share each layer's matrices.")
    pipeline: Count = key(1, "Pipeline parallelism: stages that the layers are split into.")
    context: Count = key(1, "Context parallelism: devices that share each sequence. With fsdp, this is Ulysses.")
    expert: Count = key(1, "Expert parallelism: devices that the experts are spread over.")
    expert_tensor: Count = key(1, "Expert tensor parallelism: devices that share each expert's matrices.")
    sequence: Annotated[
        bool | None, BeforeValidator(_auto_is_unset), WithJsonSchema({"enum": [True, False, "auto"]})
    ] = derived("Sequence parallelism over the tensor ranks. Default: auto, on when tensor > 1.")
    first_stage_layers: Count | None = key(None, "Layers in the first stage. Default: an even share.")
    last_stage_layers: Count | None = key(None, "Layers in the last stage. Default: an even share.")


class Offload(Section):
    optimizer: bool = key(
        False, "Keep the optimizer's state in host memory. With fsdp, the sharded weights and gradients move there too."
    )
    parameters: bool = key(False, "Keep the parameters in host memory between uses.")
    reference: bool = key(False, "Keep the reference model in host memory between uses.")


class Lora(Section):
    rank: int = required("The adapters' rank.", ge=1, le=4096)
    alpha: float = derived("An adapter's output is scaled by alpha / rank. Default: rank.", gt=0)
    targets: tuple[NonEmptyText, ...] | None = key(
        None,
        "Linear layers by name, such as q_proj. Default: all those of attention, dense MLPs and shared experts.",
        min_length=1,
    )

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class Optimizer(Section):
    lr: float = key(1e-6, "AdamW's learning rate.", gt=0)
    schedule: Annotated[Literal["constant", "linear", "cosine"], ANY_CASE] = key(
        "constant", "The learning rate schedule after warm-up. linear and cosine fall towards 0 at the job's end."
    )
    warmup_steps: int = key(0, "Steps over which the learning rate rises to lr.", ge=0, le=10**9)
    weight_decay: float = key(0.1, "AdamW's weight decay. It applies to matrices, not to norms and biases.", ge=0)
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], ...] = key(
        (0.9, 0.98), "AdamW's two decay rates.", min_length=2, max_length=2
    )
    eps: float = key(1e-8, "Added to AdamW's denominator.", gt=0)
    clip_grad: float = key(1.0, "The largest gradient norm; 0 turns clipping off.", ge=0)


def _steps_ahead(value: Any, validate: ValidatorFunctionWrapHandler) -> bool | int:
    """Validates `train.overlap`. 0 and 1 become false and true, so that each setting has one stored form."""
    try:
        steps: int = validate(value)
    except ValidationError:
        raise expected(f"true, false or a whole number from 0 to {MAX_COUNT:,}") from None
    return steps if steps > 1 else bool(steps)


Overlap = Annotated[bool | Annotated[int, Field(ge=0, le=MAX_COUNT)], WrapValidator(_steps_ahead)]


class Train(Section):
    backend: Annotated[Literal["megatron", "fsdp"], ANY_CASE] = derived("The trainer. Default: megatron; fsdp on cpu.")
    devices: Count = derived("Devices that train. Default: half of all devices. If colocated, all.")
    steps: int | None = key(
        None,
        "The number of steps. A step is one rollout and its updates. With 0, the job only evaluates.",
        ge=0,
        le=MAX_COUNT,
    )
    epochs: Count | None = key(None, "Instead of `steps`: the number of passes over the data.")
    samples_per_update: Total = derived(
        "Samples in an optimizer update (the mini-batch size). Default: all of a step's."
    )
    max_tokens_per_device: Count = key(
        8192, "The most tokens that are packed into a micro-batch, for each device. It does not change the result."
    )
    recompute: Annotated[Literal["full", "selective", "none"], ANY_CASE] = derived(
        "Activation recomputation (checkpointing). Default: full; none on cpu."
    )
    parallel: Parallel = section(Parallel, "How the model is split. With fsdp, only context applies.")
    offload: Offload = section(Offload, "What to keep in host memory.")
    optimizer: Optimizer = section(Optimizer, "AdamW's settings.")
    lora: Lora | None = key(None, "Train low-rank adapters (LoRA), and leave the model's own weights frozen.")
    overlap: Overlap = key(
        False,
        "How many steps generation may run ahead of training: true is 1, false is 0. Decoupled only. "
        "Above 1, a resumed run trains on the same rows but does not repeat the same numbers.",
    )
    fused_kernels: bool = key(True, "On Ascend, use fused kernels for RMSNorm, SwiGLU, RoPE and the experts.")
    backend_args: Arguments = key({}, "More settings for the trainer's own model config.")
