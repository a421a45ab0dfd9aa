"""What the newer families need beyond parity: their untrained tensors, their own code, and FSDP's fixes for them."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.models import edit_json, make_model
from tests.support.parity import TOLERANCE, PlainTrainer, assert_parity, make_groups, parity_job, slow, train
from tests.support.ranks import ForkedRanks
from tests.support.specs import make_job
from vime.runtime.models.checkpoint import Checkpoint
from vime.runtime.models.config import shape_of, vllm_model_arguments
from vime.runtime.models.export import write_model
from vime.runtime.models.loading import load_model
from vime.runtime.models.tokenizer import load_tokenizer, tokenizer_of
from vime.runtime.system.errors import JobError
from vime.spec.families.limits import model_refusal
from vime.spec.planning.memory.trainer import linear_attention_bytes

BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("family", "untrained"),
    [
        ("qwen3_5_moe", ("mtp.", "model.visual.")),
        ("deepseek_v3", ("model.layers.2.", BIAS)),
        slow("qwen3_next", ("mtp.",)),
        slow("glm4_moe_lite", ("model.layers.2.", BIAS)),
    ],
)
def test_the_final_model_has_the_starting_models_tensors_and_its_untrained_ones_unchanged(tmp_path, family, untrained):
    start, end = make_model(tmp_path / "start", family), tmp_path / "end"
    (start / "preprocessor_config.json").write_text("{}")
    compiled = parity_job(start, 2, {"model.dtype": "bfloat16", "train.optimizer.lr": 0.05})
    with ForkedRanks(compiled) as ranks:
        train(ranks, make_groups(compiled.job))
        ranks.call("write_model", end)
    before, after = load_file(start / "model.safetensors"), load_file(end / "model-00001.safetensors")
    assert {name: each.shape for name, each in after.items()} == {name: each.shape for name, each in before.items()}
    assert {name for name in before if torch.equal(before[name], after[name].float())} == {
        name for name in before if name.startswith(untrained)
    }
    whole_model = AutoModelForImageTextToText if family.startswith("qwen3_5") else AutoModelForCausalLM
    (model, report), original = (
        whole_model.from_pretrained(end, output_loading_info=True),
        whole_model.from_pretrained(start),
    )
    assert (type(model), model.dtype, report["missing_keys"]) == (type(original), torch.bfloat16, set())
    assert (end / "preprocessor_config.json").exists()


def test_untrained_tensors_are_those_of_the_starting_weights_where_they_have_them(tmp_path):
    base, tuned = make_model(tmp_path / "base", "qwen3_5"), make_model(tmp_path / "tuned", "qwen3_5", seed=1)
    own = {name: each for name, each in load_file(tuned / "model.safetensors").items() if not name.startswith("mtp.")}
    save_file(own, tuned / "other.safetensors")
    (tuned / "other.safetensors").replace(tuned / "model.safetensors")
    job = make_job({"model.path": base, "model.weights": tuned})
    write_model(Checkpoint(tuned).trained(), job, None, tmp_path / "final")
    expected = load_file(base / "model.safetensors") | own
    torch.testing.assert_close(load_file(tmp_path / "final/model-00001.safetensors"), expected, rtol=0, atol=0)


def test_a_job_that_only_evaluates_has_no_trainer_to_refuse_its_model():
    keys = {"model.architecture": "qwen3.5-2b", "train.backend": "megatron", "eval.data.set": "/data/set.jsonl"}
    trains, evaluates = make_job(keys), make_job(keys | {"train.steps": 0})
    assert "megatron cannot compute" in model_refusal(trains, trains.model.shape.config).message
    assert model_refusal(evaluates, evaluates.model.shape.config) is None


def run_linear_attention_across_samples(rank):
    from vime.runtime.trainers.fsdp.linear_attention import PackedLinearAttention

    PackedLinearAttention._by_segment = lambda self, function, *inputs: function(*inputs)


def load_only_parameters(rank):
    from vime.runtime.models import checkpoint

    read = checkpoint.Checkpoint.read
    checkpoint.Checkpoint.read = lambda self, name, *rest: read(self, name, *rest) * (name != BIAS)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("family", "without_fix"), [("qwen3_next", run_linear_attention_across_samples), ("glm4_moe", load_only_parameters)]
)
def test_without_its_fix_a_family_gives_other_numbers(tmp_path, family, without_fix):
    compiled = parity_job(make_model(tmp_path, family), 1)
    PlainTrainer(compiled.job).step(groups := make_groups(compiled.job))
    with ForkedRanks(compiled, without_fix) as ranks:
        assert train(ranks, groups)["logprob_gap"] > 100 * TOLERANCE


def count_what_is_read(rank):
    from vime.runtime.models import checkpoint

    read, rank.num_read = checkpoint.Checkpoint.read, 0

    def counting(self, name, *rest):
        rows = read(self, name, *rest)
        rank.num_read += rows.numel() * name.endswith(".weight")  # a stack of experts reads its matrices this way
        return rows

    checkpoint.Checkpoint.read = counting


def num_read(rank):
    return rank.num_read


@pytest.mark.heavy
def test_each_rank_reads_only_its_share_of_the_starting_weights(tmp_path):
    compiled = parity_job(make_model(tmp_path, "qwen3_moe"), 2, {"algorithm": {}})
    with ForkedRanks(compiled, count_what_is_read) as ranks:
        total = sum(tensor.numel() for tensor in load_file(tmp_path / "model.safetensors").values())
        assert ranks.call(num_read) == [total // 2] * 2


@pytest.mark.heavy
@pytest.mark.slow
def test_fsdp_starts_from_pickled_weights_too(tmp_path):
    weights = make_model(tmp_path / "weights", "qwen3_moe", seed=1)
    torch.save(load_file(weights / "model.safetensors"), weights / "pytorch_model.bin")
    (weights / "model.safetensors").unlink()
    assert_parity(parity_job(make_model(tmp_path / "model", "qwen3_moe"), 2, {"model.weights": weights}))


def test_a_tied_matrix_is_found_under_either_name(tmp_path):
    file, name = make_model(tmp_path, tie_word_embeddings=True) / "model.safetensors", "model.embed_tokens.weight"
    embedding = Checkpoint(tmp_path).read("lm_head.weight", (64, 64)).clone()
    save_file({"lm_head.weight": embedding}, file)
    assert torch.equal(Checkpoint(tmp_path).read(name, (64, 64), slice(8, 16)), embedding[8:16])


def test_the_estimate_of_linear_attention_is_near_what_a_layer_keeps(tmp_path):
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    model = load_model(make_model(tmp_path, "qwen3_5", **sizes), torch.bfloat16)
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model.model.layers[0].linear_attn(torch.randn(1, 512, 64, dtype=torch.bfloat16, requires_grad=True))
    assert sum(each.nbytes() for each in kept.values()) / 512 == pytest.approx(
        linear_attention_bytes(shape_of(tmp_path, {})), rel=0.15
    )


def test_vllm_is_told_what_a_config_from_transformers_leaves_out(tmp_path):
    def arguments(family, **changes):
        model = make_model(tmp_path / family, family)
        return vllm_model_arguments(make_job({"model": {"path": str(model), **changes}}))

    assert arguments("qwen3") == {}
    assert arguments("deepseek_v3") == {"hf_overrides": {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}}
    assert arguments("qwen3_5", config_overrides={"rms_norm_eps": 0.1}, trust_remote_code=True) == {
        "hf_overrides": {"text_config": {"rms_norm_eps": 0.1}},
        "language_model_only": True,
        "trust_remote_code": True,
    }


TOKENIZER = """
import pathlib

from transformers import PreTrainedTokenizer

from .letters import LETTERS

pathlib.Path({marker!r}).touch()


class OwnTokenizer(PreTrainedTokenizer):
    vocab_size = len(LETTERS)

    def get_vocab(self):
        return {{letter: index for index, letter in enumerate(LETTERS)}}

    def _tokenize(self, text):
        return list(text)

    def _convert_token_to_id(self, token):
        return self.get_vocab().get(token, 1)

    def _convert_id_to_token(self, index):
        return LETTERS[index]
"""


def test_a_tokenizers_own_code_runs_only_if_it_is_trusted_and_goes_into_the_final_model(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, marker = make_model(tmp_path / "model", "deepseek_v3"), tmp_path / "ran"
    (folder / "tokenizer.json").unlink()
    (folder / "tokenization_own.py").write_text(TOKENIZER.format(marker=str(marker)))
    (folder / "letters.py").write_text("LETTERS = list('$987654321')")
    (folder / "private_notes.py").write_text("")
    auto_map = {"AutoTokenizer": ["tokenization_own.OwnTokenizer", None]}
    (folder / "tokenizer_config.json").write_text(json.dumps({"auto_map": auto_map, "eos_token": "$"}))
    edit_json(folder / "generation_config.json", eos_token_id=0)

    with pytest.raises(JobError, match=r"if you trust its source, set model\.trust_remote_code: true"):
        tokenizer_of(make_job({"model.path": folder}).model)
    assert not marker.exists()
    job = make_job({"model": {"path": str(folder), "trust_remote_code": True}, "data.chat_template": False})
    assert tokenizer_of(job.model).encode("91") == [1, 9]
    write_model(Checkpoint(folder).trained(), job, None, tmp_path / "final")
    assert {path.name for path in (tmp_path / "final").glob("*.py")} == {"tokenization_own.py", "letters.py"}
    assert load_tokenizer(str(tmp_path / "final"), trusts_code=True).encode("91") == [1, 9]
