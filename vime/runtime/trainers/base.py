"""The interface of a trainer backend. All ranks call the same method at the same time."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol

from vime.runtime.algorithm.losses import Loss
from vime.runtime.batching.sequence import Floats, MicroBatch, UpdateResult

if TYPE_CHECKING:
    from torch import Tensor

    from vime.runtime.trainers.checkpoint.planners import Block
    from vime.runtime.trainers.experts import Experts
    from vime.runtime.trainers.lora import Merging
    from vime.runtime.trainers.offload import Offloader

Residency = Literal["everything", "weights", "nothing"]  # what a trainer keeps on its device
Export = Iterator["tuple[str, Tensor] | Experts"]


class Trainer(Protocol):
    """Built as `Trainer(job, device)`, once the device is active and torch's default group exists.

    Ranks with the same `replica` get the same micro-batches, and every replica gets equally many.
    """

    replica: int  # the data-parallel rank
    offloader: "Offloader"  # the caller uses it to onload what a method needs
    merging: "Merging"  # turns the policy's LoRA adapters off, if it has any

    def log_probs(self, batches: list[MicroBatch], reference: bool) -> list[Floats]:
        """Log-probabilities of each batch's response tokens under the policy or the reference, at their temperature.

        A token's value comes from one rank of the replica. The others give 0 there, or an empty list.
        `reference` needs a second model, which only a job that `loads_reference` has.
        """

    def update(self, batches: list[MicroBatch], loss: Loss, lr: float) -> UpdateResult:
        """Makes one optimizer step. If the gradient is not finite, the weights are left as they were."""

    def export(self, copy: bool) -> Export:
        """Yields the weights in the model's dtype, one at a time, under their Hugging Face names.

        Routed experts stay where they are, as `Experts`. Every rank gets each other weight whole, and must iterate to
        the end. A tied output matrix is left out. With `copy`, no result is a view of a parameter.
        """

    def adapters(self) -> dict[str, "Tensor"]:
        """With LoRA, the adapters' matrices whole and on the host, under peft's names. Every rank gets them."""

    def blocks(self) -> list["Block"]:
        """This rank's part of a checkpoint: weights and optimizer state, in a form that any other layout can load.

        It must work while the tensors are offloaded.
        """

    def load(self, folder: Path) -> None: ...
