"""The `model`, `data` and `eval` sections."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from vime.spec.families import FAMILIES
from vime.spec.families.overrides import overridden, override_refusals
from vime.spec.families.presets import PRESETS, find_preset, preset_name
from vime.spec.findings import nearest
from vime.spec.models.architecture import Architecture
from vime.spec.models.base import Section, derived, expected, key, required
from vime.spec.models.rewards import Reward
from vime.spec.models.values import (
    ANY_CASE,
    AS_MAP,
    AS_SCALAR,
    MAP_OR_SCALAR,
    Arguments,
    Count,
    Name,
    NonEmptyText,
    Paths,
    Text,
    TopK,
)


def is_folder(model_path: str) -> bool:
    """Whether a model is named by a path. Anything else is a hub id."""
    return model_path.startswith(("/", "."))


def _preset_by_name(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if "/" not in value and (preset := find_preset(value)):
        return preset.config
    close = "/" not in value and nearest(preset_name(value), PRESETS)
    hint = f"did you mean {close}?" if close else "a path must end in .json; docs/spec.md lists the presets"
    raise expected("a preset, a config.json's path or a map of its keys", hint)


class Model(Section):
    path: NonEmptyText = required("A Hugging Face folder if it starts with / or a dot, otherwise a hub id.")
    root: NonEmptyText | None = key(
        None, "A folder of models. If it is set, a relative model path is a folder under it, and not a hub id."
    )
    architecture: (
        Annotated[Architecture, BeforeValidator(_preset_by_name, json_schema_input_type=str | Architecture)] | None
    ) = derived("A preset, a config.json's path, or its keys. Default: the preset that `path` names.")
    dtype: Annotated[Literal["bfloat16", "float32"], ANY_CASE] = derived(
        "The precision of the forward pass. Default: bfloat16; float32 on cpu."
    )
    weights: NonEmptyText = derived("Starting weights, Hugging Face or Megatron torch_dist. Default: path.")
    reference: NonEmptyText = derived("The reference model for the KL term. Default: the starting weights.")
    config_overrides: Arguments = key({}, "Changes to config.json, for the trainer, the engines and the final model.")
    chat_template: NonEmptyText | None = key(None, "A Jinja file on the nodes, in place of the model's own template.")
    trust_remote_code: bool = key(False, "Run the Python code in the model's folder, as some tokenizers need.")

    @property
    def shape(self) -> Architecture | None:
        """The architecture with config_overrides applied, or None if its family is unknown."""
        stated = self.architecture
        if not stated or stated.model_type not in FAMILIES:
            return None
        if not self.config_overrides or any(override_refusals(self.config_overrides, stated.config)):
            return stated
        changed = overridden(stated.config, self.config_overrides)
        return stated.model_copy(update={name: changed.get(name) for name in Architecture.model_fields})


_PATH = "A file (.jsonl, .json, .parquet, .csv, .tsv, .arrow), a folder or a glob pattern; or a list of them."


class Rows(Section):
    """Files of prompts, and how they are read and scored: a source of training data, or an evaluation set."""

    path: Paths = required(_PATH)
    prompt_key: NonEmptyText = derived("The column with the prompt. Default: data.prompt_key.")
    label_key: NonEmptyText = derived("The column with the answer. Default: data.label_key.")
    prompt_suffix: Text = derived("Added to the last user message. Default: data.prompt_suffix.")
    reward: Reward = derived("How these rows are scored. Default: the job's reward.")


class Source(Rows):
    weight: float | None = key(
        None, "Its share of the prompts, relative to the other sources' weights. Default: its number of rows.", gt=0
    )


_PathsAlone = Annotated[Paths, AS_SCALAR]


class Data(Section):
    path: Paths | None = key(None, _PATH)
    root: NonEmptyText | None = key(
        None, "A folder of data. If it is set, relative data paths are under it, including those of `eval`."
    )
    sources: dict[Name, Annotated[_PathsAlone | Annotated[Source, AS_MAP], MAP_OR_SCALAR]] | None = key(
        None, "Instead of `path`: data to mix, by name. Each is a path, or a map of the keys below.", min_length=1
    )
    prompt_key: NonEmptyText = key("prompt", "The column with the prompt: text, or a list of messages.")
    label_key: NonEmptyText = key("label", "The column with the answer. Use dots for a nested column.")
    prompt_suffix: Text = key(
        "", "Text that is added to the last user message, usually to ask for the answer format that the reward reads."
    )
    chat_template: Annotated[Annotated[bool, AS_SCALAR] | Annotated[Arguments, AS_MAP], MAP_OR_SCALAR] = key(
        True, "Apply the model's chat template. A map gives it arguments: {enable_thinking: false}."
    )
    shuffle: bool = key(True, "Shuffle the rows in each epoch, with the job's seed.")
    max_prompt_tokens: Count = derived(
        "Rows with a longer prompt are dropped, with a warning. Default: 1024. If rollout.max_context_tokens is "
        "set, what the response leaves of it."
    )

    @property
    def mixed(self) -> dict[str, Source]:
        """`sources` of a loaded job, in which every entry is a Source. Empty for a job with `path`."""
        return {name: entry for name, entry in (self.sources or {}).items() if isinstance(entry, Source)}


EVAL_SAMPLING = ("samples_per_prompt", "temperature", "top_p", "top_k", "max_response_tokens")


class EvalSet(Rows):
    samples_per_prompt: Count = derived("Default: eval.samples_per_prompt.")
    temperature: Annotated[float, Field(ge=0)] = derived("Default: eval.temperature.")
    top_p: float = derived("Default: eval.top_p.", gt=0, le=1)
    top_k: TopK = derived("Default: eval.top_k.")
    max_response_tokens: Count = derived("Default: eval.max_response_tokens.")

    @property
    def pass_sizes(self) -> list[int]:
        """Each k for which pass@k is reported: 1, 2, 4... and the number of a prompt's samples."""
        return sorted({1 << power for power in range(self.samples_per_prompt.bit_length())} | {self.samples_per_prompt})


class Eval(Section):
    data: dict[Name, Annotated[_PathsAlone | Annotated[EvalSet, AS_MAP], MAP_OR_SCALAR]] = required(
        "The evaluation sets, by name. Each is a path, or a map of the keys below.", min_length=1
    )
    every: Count = key(5, "Steps between evaluations. The last step is always evaluated.")
    at_start: bool = key(True, "Evaluate the starting weights too, as step 0.")
    samples_per_prompt: Count = key(1, "Responses to each prompt. pass@k is reported for k up to this.")
    temperature: Annotated[float, Field(ge=0)] = derived(
        "The sampling temperature; 0 is greedy. Default: rollout.temperature."
    )
    top_p: float = derived("Nucleus (top-p) sampling. Default: rollout.top_p.", gt=0, le=1)
    top_k: TopK = derived("Top-k sampling. Default: rollout.top_k.")
    max_response_tokens: Count = derived("The longest response. Default: rollout.max_response_tokens.")

    @property
    def sets(self) -> dict[str, EvalSet]:
        """`data` of a loaded job, in which every entry is an EvalSet."""
        return {name: entry for name, entry in self.data.items() if isinstance(entry, EvalSet)}

    @property
    def longest_response(self) -> tuple[str, int]:
        """The highest limit on a response, and the key that sets it."""
        own = {f"eval.data.{name}.max_response_tokens": each.max_response_tokens for name, each in self.sets.items()}
        return max({"eval.max_response_tokens": self.max_response_tokens, **own}.items(), key=lambda item: item[1])
