"""Rules on `train.lora`."""

from vime.spec.families.adapters import target_refusal
from vime.spec.models import Job
from vime.spec.models.training import Optimizer
from vime.spec.rules.base import Problems, error, rule, warning


@rule("error", runtime="bundled", is_about_training=True)
def lora_target(job: Job) -> Problems:
    """A name in `train.lora.targets` is not a linear layer of the model's attention, dense MLPs or shared experts.

    The names are those of the model's checkpoint. Embeddings, routers and routed experts get no adapter.

    Fails: train.lora={rank: 16, targets: [linear_qkv]}; train.optimizer.lr=1e-5
    Passes: train.lora={rank: 16, targets: [q_proj, k_proj, v_proj]}; train.optimizer.lr=1e-5
    """
    lora, shape = job.train.lora, job.model.shape
    if lora and shape and (refusal := target_refusal(shape, lora)):
        yield error("train.lora.targets", refusal.message, refusal.hint)


@rule("warning", runtime="bundled", is_about_training=True)
def lora_learning_rate(job: Job) -> Problems:
    """LoRA is trained with a learning rate that suits full fine-tuning.

    An adapter starts at zero and is a product of two small matrices, so it needs about ten times that rate.

    Fails: train.lora={rank: 16}
    Passes: train.lora={rank: 16}; train.optimizer.lr=1e-5
    """
    if job.train.lora and (lr := job.train.optimizer.lr) <= Optimizer().lr:
        message = f"at a learning rate of {lr:g}, adapters hardly change the model"
        yield warning(["train.optimizer.lr", "train.lora"], message, "set train.optimizer.lr to about 1e-5")
