"""The model's tokenizer with the job's chat template, and the tokens that end a response."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import TemplateSyntaxError

from vime.runtime.models.files import model_folder
from vime.runtime.system.errors import JobError, located
from vime.runtime.system.storage import read_json
from vime.spec.families import language_config
from vime.spec.findings import Position, SpecError
from vime.spec.loading.files import read_text
from vime.spec.models.inputs import Data, Model

# A dialogue that shows how a template writes a turn.
_QUESTION, _REPLY, _FOLLOW_UP = "1+1=", "it is 2", "and 2+2="
_DIALOGUE = [
    {"role": role, "content": text} for role, text in (("user", _QUESTION), ("assistant", _REPLY), ("user", _FOLLOW_UP))
]
_TAG = re.compile(r"<[^<>\s]+>")


def tokenizer_of(model: Model) -> Any:
    """The tokenizer that a job's prompts, hooks and final model have."""
    return load_tokenizer(model.path, read_chat_template(model), model.trust_remote_code)


def load_tokenizer(model_path: str, chat_template: str | None = None, trusts_code: bool = False) -> Any:
    """Loads the model's tokenizer. `chat_template` is a template's text, and replaces the model's own."""
    from transformers import AutoTokenizer, PreTrainedConfig

    folder = model_folder(model_path)
    # Without its code, transformers may build another tokenizer from the same vocabulary.
    has_own_code = "auto_map" in read_json(folder / "tokenizer_config.json")
    needs_code = has_own_code and not (folder / "tokenizer.json").exists()
    if needs_code and not trusts_code:
        raise JobError(
            f"the tokenizer of {model_path} is Python code in the model's folder; "
            "if you trust its source, set model.trust_remote_code: true"
        )
    # transformers ignores the code if the config's model_type is deepseek_v3, as Moonlight's is.
    config = PreTrainedConfig() if needs_code else None
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=trusts_code)
    except Exception as error:  # tokenizers raises plain Exceptions for a damaged file
        raise JobError(f"{folder} holds no tokenizer that can be loaded: {error}") from None
    if not tokenizer.encode("1", add_special_tokens=False):
        raise JobError(f"{folder} lacks the tokenizer's files; download the model again")
    if chat_template is not None:
        tokenizer.chat_template = chat_template
        _require_template(tokenizer)
    return tokenizer


def read_chat_template(model: Model) -> str | None:
    """The text of `model.chat_template`, if the job has one."""
    if (path := model.chat_template) is None:
        return None
    try:
        text = read_text(path, Position(path))
    except SpecError as error:
        cause = error.findings[0].message.replace(path, located(path), 1)
        raise JobError(f"{cause}; set model.chat_template to a Jinja file on this node") from None
    if "chat_template" in read_json(Path(path)):
        raise JobError(f"{path} is JSON; save its chat_template as a Jinja file, and name that in model.chat_template")
    return text.replace("\r\n", "\n")


def _require_template(tokenizer: Any) -> None:
    """Checks that the template prints the messages. Any text is valid Jinja, and would become every prompt."""
    try:
        prompt = tokenizer.apply_chat_template(_DIALOGUE[:1], tokenize=False, add_generation_prompt=True)
    except TemplateSyntaxError as error:
        raise JobError(f"model.chat_template, line {error.lineno}: {error.message}; correct the file") from None
    except Exception:  # it may require what only the rows have, such as a system message
        return
    if _QUESTION not in prompt:
        raise JobError("model.chat_template does not write out the messages; docs/models.md shows a template")


def vocabulary_size(model_path: str, tokenizer: Any) -> int:
    """The model's vocabulary size, which is often padded beyond the tokenizer's."""
    config = language_config(read_json(model_folder(model_path) / "config.json"))
    return int(config.get("vocab_size") or len(tokenizer))


def tokens_without_embedding(model_path: str, tokenizer: Any) -> dict[int, str]:
    """The tokens that were added to the tokenizer but not to the model."""
    size = vocabulary_size(model_path, tokenizer)
    return {token: added.content for token, added in tokenizer.added_tokens_decoder.items() if token >= size}


def no_embedding(token: str) -> str:
    """The end of an error message about a prompt with a token that has no embedding."""
    return (
        f"the token {token}, which the tokenizer has and the model's embedding lacks; take it out of the prompts, "
        "or save the model again after resize_token_embeddings(len(tokenizer))"
    )


def stop_tokens(model_path: str, tokenizer: Any) -> list[int]:
    """The end-of-sequence tokens that the model's files name."""
    listed = read_json(model_folder(model_path) / "generation_config.json").get("eos_token_id")
    tokens = {tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])}
    return sorted(token for token in tokens if token is not None)


class EndOfTurn(NamedTuple):
    text: str
    token: int | None  # None if the tokenizer has no single token for it


def end_of_turn(data: Data, tokenizer: Any, stops: list[int]) -> EndOfTurn | None:
    """The marker that the chat template puts after a reply, unless one of `stops` ends the reply already.

    A base model often has a chat model's template, and keeps its own end-of-sequence token.
    """
    gap = _after_a_reply(data, tokenizer).lstrip()
    if not gap or set(stops) & set(tokenizer.encode(gap, add_special_tokens=False)):
        return None
    special = [added.content for added in tokenizer.added_tokens_decoder.values() if added.special]
    tag = _TAG.match(gap)
    if not (text := max(filter(gap.startswith, special), key=len, default=tag[0] if tag else "")):
        return None
    tokens = tokenizer.encode(text, add_special_tokens=False)
    return EndOfTurn(text, tokens[0] if len(tokens) == 1 and tokens[0] != tokenizer.unk_token_id else None)


def _after_a_reply(data: Data, tokenizer: Any) -> str:
    """What the template writes between the assistant's text and the user's next."""
    given = data.chat_template if isinstance(data.chat_template, dict) else {}
    arguments = given | {"tokenize": False, "add_generation_prompt": False, "continue_final_message": False}
    for opening in ([], [{"role": "system", "content": "add"}]):  # some templates require a system message
        try:
            text = str(tokenizer.apply_chat_template([*opening, *_DIALOGUE], **arguments))
        except Exception:  # a template is a program, and may raise anything
            continue
        return text.rpartition(_FOLLOW_UP)[0].partition(_REPLY)[2]
    return ""
