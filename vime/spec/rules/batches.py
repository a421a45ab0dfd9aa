"""Rules on batch sizes, sequence lengths and the length of the job."""

from math import isqrt
from typing import NamedTuple

from vime.spec.families.overrides import rope_of
from vime.spec.models import Job
from vime.spec.models.algorithm import CustomFunction
from vime.spec.planning.layout import longest_sample, samples_per_step
from vime.spec.rules.base import Problems, either, error, rule, warning
from vime.spec.rules.models import config_override

_RESPONSE, _CONTEXT = "rollout.max_response_tokens", "rollout.max_context_tokens"
_PROMPT = "data.max_prompt_tokens"


@rule("error")
def job_length(job: Job) -> Problems:
    """The job has both `train.steps` and `train.epochs`, or neither.

    Exactly one of them must say when the job ends.

    Fails: train.steps=200; train.epochs=2
    Passes: train.steps=null; train.epochs=2
    """
    if job.train.steps is not None and job.train.epochs:
        hint = f"keep one; `{'steps' if job.trains else 'epochs'}: null` drops a value that a base file gives"
        yield error("train.epochs", "train.steps and train.epochs are both set", hint)
    elif job.train.steps is None and not job.train.epochs:
        yield error("train.steps", "the job has no length", "set train.steps or train.epochs")


@rule("error", after=[job_length])
def evaluation_only(job: Job) -> Problems:
    """A job with `train.steps: 0` has nothing to evaluate, or names weights that only a trainer would load.

    Such a job starts only engines, which load `model.path`. To evaluate a checkpoint, export it first.

    Fails: train.steps=0
    Passes: train.steps=0; eval.data.aime=/data/aime.jsonl
    """
    if job.trains:
        return
    if not job.eval:
        yield error("train.steps", "with 0 steps the job only evaluates, and it has no eval", "add eval.data, or train")
    if job.model.weights != job.model.path:
        message = "with 0 steps no trainer starts, so nothing would load model.weights"
        yield error("model.weights", message, "remove it, and give the Hugging Face folder to evaluate in model.path")


class IdenticalSamples(NamedTuple):
    key: str
    cause: str
    fix: str


def identical_samples(job: Job) -> IdenticalSamples | None:
    """Finds a setting with which a group never has two different samples. A generate hook may make its own."""
    rollout = job.rollout
    if rollout.samples_per_prompt == 1 and not rollout.generate:
        cause = "one sample a prompt has nothing to be compared with"
        return IdenticalSamples("rollout.samples_per_prompt", cause, "use at least 2 (8 is usual)")
    if rollout.top_k == 1 and rollout.generate in (None, "multi_agent"):
        cause = "a top_k of 1 is greedy, and makes a prompt's samples all the same"
        return IdenticalSamples("rollout.top_k", cause, "remove rollout.top_k (eval.top_k may be 1)")
    return None


@rule("error", is_about_training=True)
def no_learning_signal(job: Job) -> Problems:
    """Every advantage would be 0.

    GRPO learns from how each sample's reward compares with the others of its prompt. With one sample, or
    greedy sampling, there is no difference. A generate hook may return several samples for one call, and your
    own advantage or loss function may need no comparison.

    Fails: rollout.samples_per_prompt=1
    Passes: rollout.samples_per_prompt=8
    """
    if found := identical_samples(job):
        parts = (job.algorithm.advantage, job.algorithm.policy_loss)
        if not any(isinstance(part, CustomFunction) for part in parts):
            yield error(found.key, f"{found.cause}, so nothing is learnt", found.fix)
    if job.rollout.temperature == 0:
        message = "at temperature 0 a prompt's samples are all the same, so nothing is learnt"
        yield error("rollout.temperature", message, "use about 1.0; eval.temperature may be 0")


@rule("error", after=[no_learning_signal], is_about_training=True)
def update_size(job: Job) -> Problems:
    """A step's samples do not divide into whole updates.

    The remainder would be generated and then dropped, in every step.

    Fails: rollout.prompts_per_step=8; train.samples_per_update=256
    Passes: rollout.prompts_per_step=8; train.samples_per_update=32
    """
    rollout, samples, size = job.rollout, samples_per_step(job), job.train.samples_per_update
    if samples % size:
        small = [n for n in range(1, min(isqrt(samples), 10_000) + 1) if samples % n == 0]
        closest = sorted({*small, *(samples // n for n in small)}, key=lambda n: (abs(n - size), n))[:3]
        message = (
            f"a step's {rollout.prompts_per_step} prompts x {rollout.samples_per_prompt} = {samples} samples "
            f"do not make whole updates of {size}"
        )
        hint = f"use {either(sorted(closest))}, or remove the key for one update a step"
        yield error("train.samples_per_update", message, hint)


@rule("warning")
def endless_warmup(job: Job) -> Problems:
    """The warm-up is longer than the job.

    The learning rate never reaches `lr`. Warm-up counts steps, not updates.

    Fails: train.steps=200; train.optimizer.warmup_steps=1000
    Passes: train.steps=200; train.optimizer.warmup_steps=10
    """
    steps, warmup = job.train.steps, job.train.optimizer.warmup_steps
    if steps and warmup > steps:
        message = f"the warm-up takes {warmup} steps, and the job has {steps}"
        yield warning("train.optimizer.warmup_steps", message, f"use about {steps // 20}")


@rule("error")
def context_overflow(job: Job) -> Problems:
    """A prompt and its response do not fit in the context.

    The engine would refuse long prompts or truncate their responses, perhaps after many steps. The default of
    `max_context_tokens` is always large enough.

    Fails: rollout={max_response_tokens: 2048, max_context_tokens: 2048}
    Passes: rollout={max_response_tokens: 2048, max_context_tokens: 3072}
    """
    prompt, context = job.data.max_prompt_tokens, job.rollout.max_context_tokens
    responses = {_RESPONSE: job.rollout.max_response_tokens}
    if job.eval:
        responses.update([job.eval.longest_response])
    for key, response in responses.items():
        keys = [_CONTEXT, key, _PROMPT] if key == _RESPONSE else [key, _CONTEXT]
        if response >= context:
            message = f"a response of {response} tokens leaves no room for a prompt in a context of {context}"
            yield error(keys, message, f"remove {_CONTEXT}, or raise it above {response}")
            return
        if prompt + response > context:
            message = f"a prompt of {prompt} and a response of {response} tokens overflow a context of {context}"
            # Unless it is written, the prompt's limit takes all that a longer context adds.
            longer = f"raise {_CONTEXT} to {prompt + response} and set {_PROMPT}: {prompt}"
            hint = f"{longer}, or lower {_PROMPT} to {context - response}"
            yield error(keys, message, hint)
            return


@rule("error", after=[config_override, context_overflow])
def beyond_positions(job: Job) -> Problems:
    """The context is longer than the model's position limit.

    vLLM exits at startup, unless `model.config_overrides` scales the model's RoPE or raises its limit.

    Fails: rollout.max_response_tokens=40960; train.max_tokens_per_device=41984
    Passes: rollout={max_response_tokens: 39936, memory_fraction: 0.9}; train.max_tokens_per_device=40960
    """
    limit, context = job.model.shape and job.model.shape.max_tokens, job.rollout.max_context_tokens
    arguments = str(job.rollout.engine_args)
    is_overridden = "rope" in arguments or "max_position_embeddings" in arguments
    if not limit or context <= limit or is_overridden or job.env.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN") == "1":
        return
    eval_key, eval_tokens = job.eval.longest_response if job.eval else ("", 0)
    keys = [_CONTEXT, eval_key if eval_tokens > job.rollout.max_response_tokens else _RESPONSE, _PROMPT]
    message = f"a context of {context} tokens is longer than the model's {limit} positions"
    yield error(keys, message, f"keep prompt + response within {limit}; {_longer_model(job, context)}")


def _longer_model(job: Job, context: int) -> str:
    """Returns a hint on how to extend the model's context."""
    shape = job.model.shape
    if job.runtime == "upstream" or not shape:
        return "if the model's RoPE is scaled, name its config.json in model.architecture"
    if shape.max_tokens != shape.max_position_embeddings or rope_of(shape.config)["rope_type"] == "yarn":
        return "or give rope_scaling a larger factor, in model.config_overrides"
    return (
        f"or set model.config_overrides: {{max_position_embeddings: {context}}}. "
        "docs/models.md shows YaRN, which is better if the model was not trained on this length"
    )


@rule("warning", after=[beyond_positions], is_about_training=True)
def token_budget(job: Job) -> Problems:
    """The longest sample does not fit in a micro-batch.

    Such a sample runs alone, with more tokens than `train.max_tokens_per_device`. The device may then run out of
    memory, perhaps after many steps. Context parallelism multiplies the limit.

    Fails: rollout={max_response_tokens: 8192, memory_fraction: 0.9}; train.max_tokens_per_device=4096
    Passes: rollout={max_response_tokens: 8192, memory_fraction: 0.9}; train.max_tokens_per_device=9216
    """
    longest, budget, ranks = longest_sample(job), job.train.max_tokens_per_device, job.train.parallel.context
    if longest > budget * ranks:
        message = f"a sample may have {longest} tokens, and a micro-batch holds {budget} x context {ranks}"
        hint = f"raise train.max_tokens_per_device to {-(-longest // ranks)}, or raise train.parallel.context"
        yield warning(["train.max_tokens_per_device", _RESPONSE], message, hint)
