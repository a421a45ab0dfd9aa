"""Tiny models with random weights, made on the spot so that no test needs the network."""

import copy
import json
import string

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

VOCABULARY = ["<pad>", "<end>", "<unk>", *string.digits, *string.ascii_lowercase, *" +=?:.\n"]
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }}:{{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}a:{{ opening }}{% endif %}"
)
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHAPE = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "rope_theta": 1e6,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": 1,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "first_k_dense_replace": 1}
_ROUTED |= {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.8, "num_nextn_predict_layers": 1}
_LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 24, "q_lora_rank": 40, "qk_nope_head_dim": 32}
_LATENT |= {"qk_rope_head_dim": 32, "v_head_dim": 48}
_LINEAR = {"head_dim": 64, "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_LINEAR |= {"linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
_SHARED = EXPERTS | {"shared_expert_intermediate_size": 48}
_MROPE = {"rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": 0.25}
_MROPE |= {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
_VISION |= {"num_position_embeddings": 16, "patch_size": 2}
OWN_SHAPES = {
    "qwen3_moe": EXPERTS,
    # Like the real one, it limits a token to the best half of the groups, which has two of its experts for each group.
    "deepseek_v3": _ROUTED
    | _LATENT
    | {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 4},
    "glm4_moe": _ROUTED | {"use_qk_norm": True, "attention_bias": True},
    "glm4_moe_lite": _ROUTED | _LATENT,
    "qwen3_next": _LINEAR | _SHARED,
    "qwen3_5": _LINEAR | {"rope_parameters": _MROPE},
    "qwen3_5_moe": _LINEAR | _SHARED | {"rope_parameters": _MROPE},
}
MOONLIGHT = {"model_type": "deepseek_v3", **_ROUTED, "q_lora_rank": None, "n_shared_experts": 2, "rms_norm_eps": 1e-5}


def make_tokenizer():
    """A token for each character."""
    core = Tokenizer(models.BPE({text: i for i, text in enumerate(VOCABULARY)}, [], unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    special = {"pad_token": "<pad>", "eos_token": "<end>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=CHAT_TEMPLATE, **special)


def make_model(folder, model_type="qwen3", seed=0, **shape):
    """Saves a model and its tokenizer in `folder`, and returns that."""
    shape = copy.deepcopy(SHAPE | OWN_SHAPES.get(model_type, {}) | shape)
    if model_type == "qwen2":
        del shape["head_dim"]
    torch.manual_seed(seed)
    if has_vision_tower := model_type.startswith("qwen3_5"):
        outer = {"tie_word_embeddings": shape["tie_word_embeddings"], "vision_config": _VISION}
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(model_type, text_config=shape, **outer))
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **shape))
    with torch.no_grad():
        for tensor in model.state_dict().values():
            if tensor.ndim == 1:  # norms of 1 and biases of 0 would hide a wrong mapping
                tensor.add_(torch.randn_like(tensor) * 0.1)
    model.save_pretrained(folder, save_original_format=not has_vision_tower)  # Qwen3.5's experts are stacked
    if model_type in OWN_SHAPES.keys() - {"qwen3_moe"}:  # published with a layer for multi-token prediction
        layer = f"model.layers.{shape['num_hidden_layers']}" if "n_routed_experts" in shape else "mtp"
        more = {
            f"{layer}.eh_proj.weight": torch.randn(64, 128),
            f"{layer}.mlp.experts.0.up_proj.weight": torch.randn(32, 64),
        }
        save_file(load_file(folder / "model.safetensors") | more, folder / "model.safetensors", {"format": "pt"})
    make_tokenizer().save_pretrained(folder)
    return folder


def make_base_model(folder, chat_template=CHATML):
    """Its tokenizer has ChatML's markers, and its files stop only at <end>, as with Qwen's base models."""
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.chat_template = chat_template
    (make_model(folder) / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
