"""Tiny models with real chat templates, and conversations with engines whose replies a test writes."""

import asyncio
import json
from contextlib import aclosing
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tests.support.models import edit_json, make_model
from tests.support.rollouts import job_on
from vime.runtime.driver.inputs import Inputs
from vime.runtime.engines.pool import Completion, EnginePool
from vime.runtime.rollout.agents.hook import conversation_hook
from vime.runtime.rollout.agents.request import ChatRequest
from vime.runtime.rollout.session import Task
from vime.runtime.transports.endpoint import Endpoint

FUNCTIONS = Path(__file__).with_name("agent_code")
# The last of each ends a turn.
_CHATML = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_LLAMA = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>", "<|eom_id|>", "<|eot_id|>"]
ADD = {
    "type": "function",
    "function": {
        "name": "add",
        "description": "Adds.",
        "parameters": {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}},
    },
}


def real_template(name):
    """A model's own chat template, as TRL's wheel carries it."""
    return Path(metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")).read_text("utf-8")


def make_chat_tokenizer(template):
    """A byte-level BPE with some merges, so that a text can be split in several ways."""
    core, special = Tokenizer(models.BPE()), _LLAMA if template.startswith("llama") else _CHATML
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    settings = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "special_tokens": special}
    trainer = trainers.BpeTrainer(vocab_size=448, show_progress=False, **settings)
    core.train_from_iterator([real_template("qwen2_5")], trainer)
    ends = {"bos_token": special[0], "eos_token": special[-1]}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=real_template(template), **ends)


def make_chat_model(folder, template="qwen2_5", calls_tools=False):
    """With `calls_tools`, its random weights do: some tokens are whole calls, and a sixth of all end its turn."""
    tokenizer = make_chat_tokenizer(template)
    ends = [f"<|end {number}|>" for number in range(128 * calls_tools)]
    tokenizer.add_tokens([call("add", a=a, b=b) for a in range(16 * calls_tools) for b in range(12)])
    tokenizer.add_tokens(ends, special_tokens=True)
    make_model(folder, vocab_size=len(tokenizer), max_position_embeddings=4096, eos_token_id=tokenizer.eos_token_id)
    tokenizer.save_pretrained(folder)
    edit_json(
        folder / "generation_config.json", eos_token_id=tokenizer.convert_tokens_to_ids([*ends, tokenizer.eos_token])
    )
    return folder


def call(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def user(text):
    return {"role": "user", "content": text}


def chat_job(model, folder, changes=None, **options):
    keys = {"data.max_prompt_tokens": 512, "rollout.max_context_tokens": 4096, "rollout.max_response_tokens": 256}
    return job_on(model, folder, keys | {"python_path": [str(FUNCTIONS)]} | (changes or {}), **options)


class Engines(EnginePool):
    """Gives `replies` in turn, and then the last again. Each is a text, tokens, or an async function of the prompt."""

    def __init__(self, tokenizer, replies):
        super().__init__([Endpoint("the scripted engine", "", 0, "")])
        self.tokenizer, self.replies, self.prompts, self.sampled, self.requests = tokenizer, replies, [], [], []

    async def generate_on(self, engine, prompt, sampling):
        reply = self.replies[min(len(self.prompts), len(self.replies) - 1)]
        self.prompts.append(prompt)
        self.requests.append(sampling)
        reply = await reply(prompt) if callable(reply) else reply
        tokens = [*self.tokenizer.encode(reply), self.tokenizer.eos_token_id] if isinstance(reply, str) else reply
        self.sampled.append(kept := tokens[: sampling["max_tokens"]])
        return Completion(kept, [-1.0] * len(kept), kept != tokens)


class InProcess:
    """Runs `async def talk(conversation)` in place of an agent."""

    name = "the test's agent"

    def __init__(self, talk):
        self.run = talk

    async def close(self):
        pass


async def ask(conversation, messages, **parameters):
    """Returns the message of each choice."""
    request = ChatRequest(messages=messages, **parameters)
    return [turn.reply.message for turn in await conversation.answer(request, await conversation.context_of(request))]


def converse(job, replies, talk=None, count=1):
    """Runs episodes on the first row, with `talk`, or else the job's tools or agent. Returns them and the engines."""
    inputs = Inputs.load(job)
    inputs = replace(inputs, generate=conversation_hook(InProcess(talk))) if talk else inputs
    engines = Engines(inputs.tokenizer, replies)
    runner, prompt = inputs.episodes_on(engines), inputs.source.datasets[0][0]

    async def run():
        async with aclosing(inputs):
            return await asyncio.gather(*(runner.run(Task("step 1", job.rollout), prompt, at) for at in range(count)))

    return [episode for episode, _ in asyncio.run(run())], engines


def trained_tokens(sample):
    return [token for token, mask in zip(sample.tokens[sample.prompt_length :], sample.loss_mask, strict=True) if mask]
