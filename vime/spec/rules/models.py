"""Rules on whether the trainer and the engines support the model, and compute the same one."""

from collections.abc import Iterator

from vime.spec.backends.backend_args import changes_megatrons_model, config_override_hint, is_model_key
from vime.spec.backends.engine_args import argument_name, hf_overrides
from vime.spec.families import FAMILIES, Refusal
from vime.spec.families.limits import model_refusal
from vime.spec.families.overrides import override_refusals
from vime.spec.families.presets import preset_within
from vime.spec.models import Job
from vime.spec.rules.base import Problem, Problems, error, rule, warning

_OVERRIDES = "model.config_overrides"
_LENGTH = "max_position_embeddings"
# vLLM's arguments, past and present, after which it computes another model than the trainer does.
_ENGINE_ARGS_OF_THE_MODEL = {
    *("rope_scaling", "rope_theta", "hf_config_path", "model_weights", "quantization", "quantization_config"),
    "logits_processors",
}


def _problem(refusal: Refusal) -> Problem:
    keys = [f"{_OVERRIDES}.{refusal.override}"] if refusal.override else ["model.architecture", "model.path"]
    return error(keys, refusal.message, refusal.hint)


@rule("error", runtime="bundled")
def config_override(job: Job) -> Problems:
    """A key of `model.config_overrides` is unknown, has a wrong value, or would have no effect.

    It takes the keys of config.json that change what the model computes and leave its weights as they are.

    Fails: model.config_overrides={max_position_embedings: 65536}
    Passes: model.config_overrides={max_position_embeddings: 65536}
    """
    config = job.model.architecture.config if job.model.architecture else {}
    return map(_problem, override_refusals(job.model.config_overrides, config))


@rule("error", after=[config_override], runtime="bundled")
def unsupported_model(job: Job) -> Problems:
    """The trainer or the engine cannot compute this model.

    docs/models.md lists the families that each trainer takes, and their limits, such as no quantization and no
    sliding window. If the spec does not give the architecture, doctor makes the same check with the model's
    config.json.

    Fails: model.path=Qwen/Qwen3.5-2B; rollout.devices_per_engine=1; train.parallel.tensor=1
    Passes: model.path=Qwen/Qwen3.5-2B; rollout.devices_per_engine=1; train.backend=fsdp; train.parallel.tensor=1
    """
    if job.model.architecture and (refusal := model_refusal(job, job.model.architecture.config)):
        yield _problem(refusal)


@rule("error", "warning", runtime="bundled")
def one_sided_model(job: Job) -> Problems:
    """`backend_args` or `engine_args` changes the model only in the trainer, or only in the engines.

    The trainer would learn from samples of another model, and the final model would lack the change.
    `model.config_overrides` applies to the trainer, the engines and the final model. A larger
    `max_position_embeddings` changes no result, so it is only a warning.

    Fails: rollout.engine_args.hf_overrides={rms_norm_eps: 0.01}
    Passes: model.config_overrides={rms_norm_eps: 0.01}
    """
    for keys, name, side in (*_trainer_changes(job), *_engine_changes(job)):
        is_harmless = name == _LENGTH and side != "megatron" and name not in job.model.config_overrides
        report = warning if is_harmless else error
        where = "the engines" if side == "engines" else "the trainer"
        yield report(keys, f"{name} would change the model in {where} alone", config_override_hint(name))
    for written in job.rollout.engine_args:
        if argument_name(written) == "chat_template":
            message = "the engines are sent tokens, and apply no chat template"
            yield error(f"rollout.engine_args.{written}", message, "name the file in model.chat_template")


_Change = tuple[list[str], str, str]  # the spec's keys, the setting, and who would follow it


def _trainer_changes(job: Job) -> Iterator[_Change]:
    backend = job.train.backend
    for name, value in job.train.backend_args.items():
        is_as_the_engines = name == "attention_dropout" and value == 0
        if changes_megatrons_model(name) if backend == "megatron" else is_model_key(name) and not is_as_the_engines:
            yield [f"train.backend_args.{name}"], name, backend


def _engine_changes(job: Job) -> Iterator[_Change]:
    for written, value in job.rollout.engine_args.items():
        key, name = f"rollout.engine_args.{written}", argument_name(written)
        if name in _ENGINE_ARGS_OF_THE_MODEL:
            yield [key], name, "engines"
        for inner in hf_overrides(value) if name == "hf_overrides" else ():
            if is_model_key(inner) and inner != "attention_dropout":
                yield [f"{key}.{inner}", key], inner, "engines"


@rule("warning", runtime="bundled")
def tool_format(job: Job) -> Problems:
    """The job has tools, and vime cannot parse the tool calls of this model family.

    Your model may have another chat template, so this is a warning. Doctor reads the real template, and refuses one
    whose tool calls vime cannot parse.

    Fails: model.architecture=moonlight-16b-a3b; rollout.tools=[mine.add]; rollout.max_context_tokens=8192;
        train.offload.optimizer=true; train.parallel.expert=4; rollout.memory_fraction=0.9
    Passes: model.architecture=moonlight-16b-a3b; train.offload.optimizer=true; train.parallel.expert=4
    """
    shape = job.model.shape
    if job.rollout.tools and shape and not shape.family.has_readable_tool_calls and not job.model.chat_template:
        message = f"vime cannot read the tool calls of a published {shape.model_type} model"
        yield warning("rollout.tools", message, "set model.chat_template to one with a format of docs/agents.md")


@rule("warning")
def unknown_architecture(job: Job) -> Problems:
    """The model's shape is not known, so the rules on shapes and memory are skipped.

    Name a preset or the model's config.json in `model.architecture`. Without one, only a path whose last
    part is exactly a preset's name is recognised.

    Fails: model.path=/models/ours
    Passes: model.path=/models/ours; model.architecture=qwen3-4b
    """
    model = job.model
    if model.architecture and not model.shape:
        message = f"layouts and memory are not checked for a {model.architecture.model_type} model"
        hint = f"they are for {', '.join(FAMILIES)}; to accept that, add unknown-architecture to lint.ignore"
        yield warning("model.architecture", message, hint)
    elif not model.architecture and job.hardware.is_ascend:
        hint = "copy the model's config.json beside the spec, and set model.architecture: config.json"
        if base := preset_within(model.path):
            hint += f"; or set it to {base}, if this is a fine-tune of that"
        yield warning("model.path", "this names no preset, so layouts and memory are not checked", hint)
