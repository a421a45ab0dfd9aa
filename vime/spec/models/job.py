"""The top level of the spec."""

import posixpath
from typing import Annotated, Literal

from pydantic import BeforeValidator, WithJsonSchema

from vime.spec.models.algorithm import Algorithm
from vime.spec.models.base import Section, derived, key, matching, required, section
from vime.spec.models.cluster import Cluster, Container
from vime.spec.models.hardware import HARDWARE, Hardware
from vime.spec.models.inputs import Data, Eval, Model, Rows, Source
from vime.spec.models.outputs import Checkpoint, SaveRollouts, Tracking
from vime.spec.models.rewards import CustomReward, Reward, nested_rewards
from vime.spec.models.rollout import Rollout
from vime.spec.models.training import Train
from vime.spec.models.values import (
    ANY_CASE,
    AS_MAP,
    MAP_OR_SCALAR,
    SWITCH,
    Count,
    NonEmptyText,
    Off,
    Text,
    VariableName,
)

JobName = Annotated[str, matching(r"[a-z0-9][a-z0-9.-]{0,99}", "lower-case letters, digits, dots and hyphens")]
VariableValue = Annotated[Text, WithJsonSchema({"type": ["string", "number", "boolean"]})]


class Upstream(Section):
    args: tuple[Text, ...] = key((), "More arguments for train.py. A flag that vime derives is refused.")
    path: NonEmptyText = derived("The folder with train.py, on the nodes. Default: the image's, /root/vime.")


class Lint(Section):
    ignore: tuple[str, ...] = key((), "Rules whose warnings are not reported.")


class Job(Section):
    version: Annotated[Literal[1], BeforeValidator(lambda value: 1 if value == "1" else value)] = key(
        1, "The version of the spec's format. Defaults never change within a version."
    )
    name: JobName = required("The job's name, and its folder under generated/ and output_root.")
    output_root: NonEmptyText = key(
        "runs", "Results go to <output_root>/<name>. On several nodes it must be shared storage."
    )
    seed: int = key(1234, "The random seed of the data order and of sampling.", ge=0, lt=1 << 32)
    runtime: Annotated[Literal["bundled", "upstream"], ANY_CASE] = key(
        "bundled", "bundled is vime's own runtime. upstream is train.py of the published upstream image."
    )
    upstream: Upstream = section(Upstream, "Settings for `runtime: upstream`.")
    placement: Annotated[Literal["decoupled", "colocated"], ANY_CASE] = key(
        "decoupled",
        "decoupled gives the trainer and the engines their own devices. With colocated, they take turns on the same "
        "devices.",
    )
    restarts: int = key(
        0, "How many times to resume from the last checkpoint after a crash or a lost node.", ge=0, le=1000
    )
    stall_timeout: Count = key(
        7200, "Seconds without progress (a load, a sample, a micro-batch, a save) before the job fails."
    )
    cluster: Cluster = required("The machines.")
    container: Annotated[Off | Annotated[Container, AS_MAP], MAP_OR_SCALAR, SWITCH] = derived(
        "The container, or false for bare metal. Default: on for Ascend or Kubernetes; off with cluster.platform."
    )
    model: Model = required("The model to train.")
    data: Data = section(Data, "The prompts and their answers.")
    reward: Reward = required(
        "math, deepscaler, dapo, gsm8k, last_number, exact, agent, or a map with function, url, sum or by."
    )
    rollout: Rollout = section(Rollout, "How responses are generated.")
    train: Train = section(Train, "How the model is updated.")
    algorithm: Algorithm = section(Algorithm, "Advantages, the loss, and which samples are trained on.")
    eval: Eval | None = key(None, "Held-out sets to score as the job runs.")
    checkpoint: Annotated[Off | Annotated[Checkpoint, AS_MAP], MAP_OR_SCALAR, SWITCH] = section(
        Checkpoint, "When to save, or false for never."
    )
    save_rollouts: Annotated[Off | Annotated[SaveRollouts, AS_MAP], MAP_OR_SCALAR, SWITCH] = derived(
        "Save every sample in rollouts/, or false for none. Default: on, except with `runtime: upstream`."
    )
    tracking: Tracking = section(Tracking, "Where metrics go, besides metrics.jsonl.")
    python_path: tuple[NonEmptyText, ...] = key(
        (), "Folders with your own code: rewards, generate, tools, an agent and the functions of `algorithm`."
    )
    env: dict[VariableName, VariableValue] = key(
        {}, "Environment variables. Each value is used exactly as it is written."
    )
    secrets: tuple[VariableName, ...] = key(
        (), "The names of environment variables to take from the launching shell, such as WANDB_API_KEY."
    )
    lint: Lint = section(Lint, "Settings for `vime lint`.")

    @property
    def hardware(self) -> Hardware:
        return HARDWARE[self.cluster.hardware]

    @property
    def output(self) -> str:
        return posixpath.join(self.output_root, self.name)

    @property
    def trains(self) -> bool:
        """With `train.steps: 0`, a job only evaluates, and has no trainer."""
        return self.train.steps != 0

    @property
    def loads_reference(self) -> bool:
        """Whether the KL term needs a second model. With LoRA, the frozen weights are the starting weights."""
        is_the_frozen_model = bool(self.train.lora) and self.model.reference == self.model.weights
        return self.algorithm.kl_loss_coef > 0 and not is_the_frozen_model

    @property
    def sources(self) -> dict[str, Source]:
        """The training data, by the key of its section. A job that only evaluates reads none."""
        data = self.data
        if not self.trains:
            return {}
        if data.path is None:
            return {f"data.sources.{name}": source for name, source in data.mixed.items()}
        shared = {name: getattr(data, name) for name in ("path", "prompt_key", "label_key", "prompt_suffix")}
        return {"data": Source.model_construct(**shared, reward=self.reward)}

    @property
    def all_rows(self) -> dict[str, Rows]:
        """The training data and the evaluation sets, by the key of each one's section."""
        sets = self.eval.sets if self.eval else {}
        return {**self.sources, **{f"eval.data.{name}": entry for name, entry in sets.items()}}

    @property
    def rewards(self) -> dict[str, Reward]:
        """Every reward by its key, with the parts of sums and the cases. A copy of the job's is not repeated."""
        own = {f"{key}.reward": rows.reward for key, rows in self.all_rows.items() if rows.reward != self.reward}
        return dict(
            each for key, reward in {"reward": self.reward, **own}.items() for each in nested_rewards(key, reward)
        )

    @property
    def custom_rewards(self) -> dict[str, CustomReward]:
        return {key: reward for key, reward in self.rewards.items() if isinstance(reward, CustomReward)}

    @property
    def reward_functions(self) -> list[str]:
        return [reward.function for reward in self.custom_rewards.values() if reward.function]

    @property
    def functions(self) -> list[str]:
        """The dotted paths of all the user's functions."""
        return [*self.rollout.functions, *self.reward_functions, *self.algorithm.functions.values()]

    @property
    def longest_context(self) -> int:
        """The most tokens in a prompt and response. Evaluation may allow longer responses than training."""
        evaluation = self.data.max_prompt_tokens + self.eval.longest_response[1] if self.eval else 0
        return max(self.rollout.max_context_tokens, evaluation)

    @property
    def is_bundled_on_ascend(self) -> bool:
        """Whether vime's own Ascend device layer runs the job."""
        return self.hardware.is_ascend and self.runtime == "bundled"

    @property
    def is_colocated(self) -> bool:
        return self.placement == "colocated" and self.trains
