"""Model folders that a trainer or an engine would refuse, and the hints that lead from each to a job that starts."""

import json
import re
from pathlib import Path

import pytest
from tokenizers.processors import TemplateProcessing

from tests.support.models import CHAT_TEMPLATE, CHATML, edit_json, make_base_model, make_model, make_tokenizer
from vime.runtime.driver.inputs import Inputs
from vime.runtime.models.tokenizer import tokenizer_of

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
MEGATRON = {"train.backend": "megatron"}
MESSAGES = [{"role": "user", "content": "1+1"}]


def write_prompts(node, *prompts):
    node.data.write_text("".join(f"{json.dumps({'prompt': prompt, 'label': 1})}\n" for prompt in prompts))


@pytest.mark.parametrize("trainer", ["fsdp", "megatron"])
@pytest.mark.parametrize("key", ["model.path", "model.weights", "model.reference"])
def test_fp8_weights_are_to_be_converted_whatever_the_trainer(node, trainer, key):
    edit_json(make_model(node.folder / "fp8") / "config.json", quantization_config=FP8)
    said = node.check("shape", {"train.backend": trainer, key: node.folder / "fp8", "algorithm.kl_loss_coef": 0.1})
    assert re.fullmatch(r"error: .*quantized \(fp8\).*convert the checkpoint to bf16[^\n]*", said)
    assert "train.backend" not in said


def test_a_family_is_refused_even_if_its_sizes_have_other_names(node):
    (node.model / "config.json").write_text(json.dumps({"model_type": "gpt2", "n_layer": 2}))
    assert "vime does not support a model whose model_type is gpt2" in node.check("shape")


def test_a_preset_does_not_hide_what_the_folder_holds(node):
    edit_json(node.model / "config.json", rope_scaling={"type": "dynamic", "factor": 4.0})
    changes = MEGATRON | {"model.architecture": "qwen3-0.6b"}
    assert re.fullmatch(
        "error: .*megatron cannot compute dynamic RoPE; set train.backend: fsdp", node.check("shape", changes)
    )


def test_overrides_are_checked_on_the_real_model(node):
    assert "has no experts" in node.check("shape", {"model.config_overrides.num_experts_per_tok": 2})
    longer = {"rollout.max_response_tokens": 600}
    assert "{max_position_embeddings: 664}" in node.check("shape", longer)
    assert node.check("shape", longer | {"model.config_overrides.max_position_embeddings": 664}) == ""


def test_weights_that_the_trainer_cannot_load(node):
    other = make_model(node.folder / "other", num_hidden_layers=3)
    assert "do not fit model.path: num_hidden_layers is 3, not 2" in node.check("shape", {"model.weights": other})
    (make_model(other) / "model.safetensors").rename(other / "pytorch_model.bin")
    assert node.check("shape", {"model.weights": other}) == ""
    for changes in ({"model.path": other}, MEGATRON | {"model.weights": other}):
        assert "as .bin files" in node.check("shape", changes)


def test_a_token_beyond_the_embedding_is_an_error_only_if_a_prompt_has_it(node):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([f"<tool{number}>" for number in range(65 - len(tokenizer))])
    tokenizer.save_pretrained(node.model)
    within, beyond = tokenizer.convert_ids_to_tokens([63, 64])
    write_prompts(node, *[f"1+1 {within}"] * 300)
    assert node.check("data") == ""
    assert f"row 1: the prompt has the token {beyond}" in node.check("data", {"data.prompt_suffix": beyond})
    write_prompts(node, *["1+1"] * 299, f"1+1 {beyond}")
    assert re.fullmatch(f"error: .*row 300: the prompt has the token {beyond}.*", node.check("data"))


def test_rendered_prompts_get_one_bos_once_the_hint_is_followed(node):
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    bos = tokenizer.bos_token_id
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", bos)])
    tokenizer.save_pretrained(node.model)
    write_prompts(node, *["<s>1+1", "1+1"] * 2)
    assert node.check("data").endswith("set data.chat_template: false")
    data = Inputs.load(node.site({"data.chat_template": False, "data.max_prompt_tokens": 4}).job).source.datasets[0]
    assert [row.tokens for row in data] == [[bos, *tokenizer.encode("1+1", add_special_tokens=False)]] * 4


def test_messages_for_a_model_without_a_template_lead_to_a_job_that_starts(node):
    (node.model / "chat_template.jinja").unlink()
    write_prompts(node, *[MESSAGES] * 4)
    for is_on in (True, False):
        assert "name a Jinja file in model.chat_template" in node.check("data", {"data.chat_template": is_on})
    (node.folder / "chat.jinja").write_text(CHAT_TEMPLATE)
    changes = {"model.chat_template": node.folder / "chat.jinja"}
    assert node.check("data", changes) == ""
    assert Inputs.load(node.site(changes).job).source.datasets[0][0].text == "u:1+1\na:"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (None, "error: cannot read .*chat.jinja: No such file.*model.chat_template.*"),
        ("", "error: model.chat_template does not write out the messages.*"),
        ("a\n{% for %}", "error: model.chat_template, line 2: .*"),
        (json.dumps({"chat_template": CHAT_TEMPLATE}), "error: .*is JSON; save its chat_template.*"),
        (CHATML, r"warning: .*ends a reply with <\|im_end\|>, which is no token of this model.*"),
    ],
)
def test_a_template_file_that_cannot_work(node, text, expected):
    if text is not None:
        (node.folder / "chat.jinja").write_text(text)
    assert re.fullmatch(expected, node.check("data", {"model.chat_template": node.folder / "chat.jinja"}))


def test_a_base_model_with_a_chat_models_template_needs_no_change(node):
    assert node.check("data", {"model.path": make_base_model(node.folder / "base")}) == ""


def test_the_manuals_template_gives_a_base_model_prompts_and_an_end(node):
    manual = (Path(__file__).parents[2] / "docs/models.md").read_text()
    (node.folder / "chat.jinja").write_text(re.search("(?s)```jinja\n(.*?)```", manual)[1])
    changes = {"model.chat_template": node.folder / "chat.jinja"}
    assert node.check("data", changes) == ""
    tokenizer, reply = tokenizer_of(node.site(changes).job.model), {"role": "assistant", "content": "2"}
    text = tokenizer.apply_chat_template([*MESSAGES, reply, *MESSAGES], tokenize=False, add_generation_prompt=True)
    assert text == "User: 1+1\n\nAssistant: 2<end>\n\nUser: 1+1\n\nAssistant:"
