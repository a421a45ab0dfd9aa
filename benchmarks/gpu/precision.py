"""One update on a GPU, compared with the reference implementation in float32."""

from collections.abc import Iterable
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from benchmarks.gpu.inputs import config_of, random_groups, write_random_model
from benchmarks.gpu.rank import LoneRank, job_of
from vime.rehearsal.on_device.plain_update import PlainTrainer
from vime.runtime.models.checkpoint import Checkpoint, checkpoint_views
from vime.runtime.models.loading import load_model
from vime.runtime.sample import Group, samples_of
from vime.spec.models import Job

MODELS = {"dense": ("qwen3-0.6b", 28), "experts": ("qwen3-30b-a3b", 2)}  # the preset, and the number of layers
CASES = {
    f"{model}-{backend}-{dtype}": (model, backend, dtype)
    for model in MODELS
    for backend, dtype in [
        ("transformers", "bfloat16"),
        *((backend, dtype) for backend in ("fsdp", "megatron") for dtype in ("bfloat16", "float32")),
    ]
}
COLUMNS = ("Case", "Log-probabilities", "Gradient norm", "1 - cosine")
# With so large an epsilon and rate, a weight's change is proportional to its gradient, and bfloat16 can hold it.
SETTINGS = ["train.optimizer.eps=1", "train.optimizer.lr=1000", "train.optimizer.weight_decay=0"]
SETTINGS += ["cluster.devices_per_node=1", "train.max_tokens_per_device=4096", "algorithm.entropy_coef=0.01"]

Weights = dict[str, Tensor]


def measure(folder: Path, model: str, backend: str, dtype: str) -> list[str]:
    preset, num_layers = MODELS[model]
    path = write_random_model(config_of(preset, num_hidden_layers=num_layers), folder / "model")
    trainer = "fsdp" if backend == "transformers" else backend
    compiled = job_of(path, [*SETTINGS, f"train.backend={trainer}", f"model.dtype={dtype}"])
    groups = random_groups(compiled.job, 256, (128, 1024))
    expected, expected_weights = plain_step(compiled.job, groups, "float32")
    if backend == "transformers":
        metrics, weights = plain_step(compiled.job, groups, dtype)
    else:
        lone = LoneRank(compiled)
        lone.rank.keep_on_device("nothing")  # as while the engines run
        lone.rank.keep_on_device("everything")
        metrics, weights = lone.train(groups), on_host(lone.rank.export())
    norm_error = abs(metrics["grad_norm"] / expected["grad_norm"] - 1)
    cosine = cosine_of_changes(Checkpoint(path).trained(), weights, expected_weights)
    return [f"{difference:.2g}" for difference in (metrics["logprob_gap"], norm_error, 1 - cosine)]


def plain_step(job: Job, groups: list[Group], dtype: str) -> tuple[dict[str, float], Weights]:
    """Trains with transformers alone. The first call gives the samples their log-probabilities, as an engine does."""
    model = load_model(Path(job.model.path), dtype, attn_implementation="sdpa", experts_implementation="eager").cuda()
    plain, gaps = PlainTrainer(job, model, None), []
    with torch.device("cuda"):
        for sample in (sample for group in groups for sample in samples_of(group)):
            own = plain.log_probs(model, sample)
            sample.rollout_log_probs = sample.rollout_log_probs or own.tolist()
            gaps += (own - torch.tensor(sample.rollout_log_probs)).abs().tolist()
        metrics = plain.step(groups) | {"logprob_gap": fmean(gaps)}
    return metrics, on_host(view for each in model.named_parameters() for view in checkpoint_views(*each))


def on_host(tensors: Iterable[tuple[str, Tensor]]) -> Weights:
    return {name: tensor.detach().cpu() for name, tensor in tensors}


def cosine_of_changes(before: Iterable[tuple[str, Tensor]], first: Weights, second: Weights) -> float:
    products = []
    for name, start in before:
        changes = torch.stack([(each[name].cuda().double() - start.cuda()).flatten() for each in (first, second)])
        products.append(changes @ changes.T)
    total = torch.stack(products).sum(0)
    return float(total[0, 1] / total.diagonal().prod().sqrt())
