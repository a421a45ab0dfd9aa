"""Lint and doctor refuse exactly the models that each trainer refuses, over seeded families and settings.

Each model goes through the real trainer. One that is accepted must give transformers' log-probabilities. One that
is refused is built again without the check, and must then fail or give other numbers.
"""

import json
import random
import shutil
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.models import make_model
from tests.support.parity import parity_job
from tests.support.ranks import ForkedRanks
from vime.runtime.batching.sequence import TrainSequence
from vime.runtime.doctor.base import Site
from vime.runtime.doctor.model import check_shape
from vime.runtime.models import config as model_config
from vime.runtime.system.errors import JobError
from vime.runtime.trainers.rank import build_trainer
from vime.spec import rules
from vime.spec.families import FAMILIES, TRAINABLE
from vime.spec.families.overrides import CHANGEABLE

pytestmark = pytest.mark.heavy

TOLERANCE = 2e-5
TOKENS = np.random.default_rng(0).integers(3, 64, 96)
LENGTH = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, LENGTH: 8192}
# What the weights are made for.
LAYERS = [
    {"attention_bias": True},
    {"mlp_bias": True},
    {"tie_word_embeddings": True},
    {"num_key_value_heads": 4},
    {"decoder_sparse_step": 2},
    {"mlp_only_layers": [0]},
]
# What is written into config.json afterwards, or given as overrides.
SETTINGS = [
    {"rms_norm_eps": 0.01},
    {"rope_theta": 500},
    {"hidden_act": "gelu"},
    {"hidden_act": "swiglu"},
    {"attention_dropout": 0.1},
    {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 0},
    {"use_sliding_window": False, "sliding_window": None},
    {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, LENGTH: 128}},
    {"rope_scaling": {"type": "linear", "factor": 2.0}},
    {"rope_scaling": {"rope_type": "yarn", LENGTH: 128}},
    {"rope_scaling": {"rope_type": "su", "factor": 2.0}},
    {"rope_scaling": LLAMA3},
    {"rope_scaling": LLAMA3 | {LENGTH: 64}},
    {"rope_scaling": {"type": "linear", "factor": 2.0}, "partial_rotary_factor": 0.5},
    {"num_experts_per_tok": 1},
    {"num_experts_per_tok": 1, "norm_topk_prob": False},
    {"num_experts_per_tok": 3, "norm_topk_prob": False},
    {"num_experts_per_tok": 5},
    {"architectures": None},
    {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
]
# These may agree here. The reference runs without dropout, another family's limits are not known, and Megatron is
# held to SiLU, the only activation that its production engine has.
REFUSED_ON_PRINCIPLE = ("attention dropout", "whose model_type is", "megatron cannot compute the activation gelu")


class Case(NamedTuple):
    description: str
    folder: Path
    overrides: dict
    expected: np.ndarray | None  # None if transformers cannot compute it either


def draws(seed, count):
    """Each change once, by itself where it applies; then random mixtures, and families that vime does not take."""
    rng = random.Random(seed)
    for change in [*LAYERS, *SETTINGS] if seed == 0 else ():
        readers = [name for name in TRAINABLE if change.keys() & set(FAMILIES[name].own_keys)]
        layers = change if change in LAYERS else {}
        yield rng.choice(readers or TRAINABLE), layers, {} if layers else change, rng.random() < 0.5
    for _ in range(count):
        family = rng.choice([*TRAINABLE * 3, "mistral", "gemma"])
        settings = rng.choice(SETTINGS) | rng.choice([{}, *SETTINGS[:2]])
        yield family, rng.choice([{}, {}, *LAYERS]), settings, rng.random() < 0.5


def make_case(folder, family, layers, settings, as_overrides):
    """The reference reads the settings from a config.json in transformers 4's spelling, and not through vime."""
    plain, changed = make_model(folder / "plain", family, **layers), folder / "changed"
    config = json.loads((shutil.copytree(plain, changed) / "config.json").read_text())
    text = config.get("text_config", config)
    rope = text.pop("rope_parameters", {})
    if "linear_attention" not in text.get("layer_types", ()):
        text.pop("layer_types", None)
    text |= {name: rope[name] for name in ("partial_rotary_factor",) if name in rope} | {"rope_theta": 1e6} | settings
    (changed / "config.json").write_text(json.dumps(config))
    is_moe = family in FAMILIES and FAMILIES[family].router is not None
    as_overrides &= all(name in CHANGEABLE and (is_moe or "expert" not in name) for name in settings)
    description = f"{family} with {layers} and {'the overrides ' * as_overrides}{settings}"
    return Case(description, plain if as_overrides else changed, settings if as_overrides else {}, reference(changed))


@torch.no_grad()
def reference(folder):
    try:
        model = AutoModelForCausalLM.from_pretrained(
            folder, attn_implementation="eager", experts_implementation="eager"
        )
        logits = model(torch.tensor(TOKENS[None, :-1]), use_cache=False).logits[0]
    except Exception:
        return None
    return logits.log_softmax(-1)[range(len(logits)), TOKENS[1:]].numpy()


def job_for(case, trainer, changes=None):
    keys = {"train.backend": trainer, "rollout.temperature": 1, "algorithm": {}, "train.max_tokens_per_device": 99}
    return parity_job(case.folder, 1, keys | {"model.config_overrides": case.overrides} | (changes or {}))


def log_probs(rank, job):
    batch = [TrainSequence(TOKENS[:1], TOKENS[1:])]
    with mock.patch("megatron.core.parallel_state.initialize_model_parallel"):  # the rank's groups serve them all
        return build_trainer(job, rank.device).log_probs([batch], reference=False)[0]


def attempt(rank, job):
    """The trainer's refusal or None, and its log-probabilities with the check taken away, or None if it fails."""
    try:
        return None, log_probs(rank, job)
    except JobError as error:
        refusal = str(error)
    try:
        with mock.patch.object(model_config, "model_refusal", return_value=None):
            return refusal, log_probs(rank, job)
    except Exception:
        return refusal, None


def disagreements(case, trainer, ranks):
    compiled = job_for(case, trainer)
    ((refusal, found),) = ranks.call(attempt, compiled.job)
    by_doctor = [text for _, text in check_shape(Site(compiled, compiled.layout.head))]
    stated = job_for(case, trainer, {"model.architecture": str(case.folder / "config.json")}).job
    by_lint = [f"{case.folder}: {each.message}; {each.hint}" for each in rules.check(stated)]
    if not by_lint == by_doctor == [refusal] * bool(refusal):
        yield f"lint says {by_lint}, doctor {by_doctor}, and the trainer {refusal}"
    is_right = found is not None and case.expected is not None and np.abs(found - case.expected).max() < TOLERANCE
    if not refusal and not is_right:
        yield "it is accepted, and does not give transformers' numbers"
    # Some families' layers ignore a window, but an engine's cache applies it. An override without effect is an error.
    family = FAMILIES.get(case.description.split()[0])
    ignores_window = family and "use_sliding_window" not in family.own_keys
    on_principle = [*REFUSED_ON_PRINCIPLE, "does nothing", *(["a sliding window"] if ignores_window else [])]
    if refusal and is_right and not any(reason in refusal for reason in on_principle):
        yield f"it gives transformers' numbers, and is refused: {refusal}"


@pytest.mark.parametrize(("seed", "count"), [(0, 12), pytest.param(1, 150, marks=pytest.mark.slow)])
def test_lint_and_doctor_refuse_exactly_what_each_trainer_cannot_compute(tmp_path, seed, count):
    cases = [make_case(tmp_path / str(number), *draw) for number, draw in enumerate(draws(seed, count))]
    ordinary = Case("", make_model(tmp_path / "ordinary"), {}, None)
    faults = []
    for trainer in ("fsdp", "megatron"):
        with ForkedRanks(job_for(ordinary, trainer)) as ranks:
            for case in cases:
                faults += [f"{trainer}, {case.description}: {fault}" for fault in disagreements(case, trainer, ranks)]
    assert not faults, "\n".join(faults)
