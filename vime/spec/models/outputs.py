"""The `checkpoint`, `save_rollouts` and `tracking` sections."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, WithJsonSchema

from vime.spec.loading.tree import Bare
from vime.spec.models.base import Section, expected, key
from vime.spec.models.values import ANY_CASE, Count, NonEmptyText


def _count_or_all(value: Any) -> Any:
    value = Bare(value.lower()).guess() if isinstance(value, str) else value
    if value != "all" and not (type(value) is int and value >= 1):
        raise expected("a whole number from 1, or all")
    return value


class Checkpoint(Section):
    every: Count = key(10, "Steps between checkpoints. The last step is always saved.")
    keep: Annotated[
        int | Literal["all"],
        BeforeValidator(_count_or_all),
        WithJsonSchema({"anyOf": [{"type": "integer", "minimum": 1}, {"const": "all"}]}),
    ] = key(2, "How many of the newest checkpoints to keep, or all.")
    best: NonEmptyText | None = key(
        None, "A metric, such as eval/aime. The checkpoint of the step with its highest value is kept too."
    )


class SaveRollouts(Section):
    every: Count = key(1, "Save the samples of one step in this many. Those of every evaluation are saved too.")


class TensorBoard(Section):
    path: NonEmptyText | None = key(None, "The folder for event files. Default: <output>/tensorboard.")


Mode = Annotated[Literal["online", "offline"], ANY_CASE]


class WeightsAndBiases(Section):
    project: NonEmptyText = key("vime", "The project.")
    entity: NonEmptyText | None = key(None, "The team. Default: the API key's own.")
    group: NonEmptyText | None = key(None, "A group of runs.")
    mode: Mode = key("online", "Offline runs are written to <output>/wandb.")


class SwanLab(Section):
    project: NonEmptyText = key("vime", "The project.")
    workspace: NonEmptyText | None = key(None, "The organisation. Default: the API key's own.")
    mode: Mode = key("online", "Offline runs are written to <output>/swanlab.")


class Tracking(Section):
    tensorboard: TensorBoard | None = key(None, "Write TensorBoard events; `{}` for the defaults.")
    wandb: WeightsAndBiases | None = key(None, "Log to Weights & Biases.")
    swanlab: SwanLab | None = key(None, "Log to SwanLab.")
