"""The model's tokenizer, and the tokens that end a response."""

from typing import Any

from vime.runtime.errors import JobError
from vime.runtime.model_files import model_folder
from vime.runtime.supervisor.records import read_json


def load_tokenizer(model_path: str) -> Any:
    from transformers import AutoTokenizer

    folder = model_folder(model_path)
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder)
    except Exception as error:  # tokenizers raises plain Exceptions for a damaged file
        raise JobError(f"{folder} holds no tokenizer that can be loaded: {error}") from None
    if not tokenizer.encode("1", add_special_tokens=False):
        raise JobError(f"{folder} lacks the tokenizer's files; download the model again")
    return tokenizer


def vocabulary_size(model_path: str, tokenizer: Any) -> int:
    """The model's, which is often padded beyond the tokenizer's."""
    return int(read_json(model_folder(model_path) / "config.json").get("vocab_size") or len(tokenizer))


def stop_tokens(model_path: str, tokenizer: Any) -> list[int]:
    listed = read_json(model_folder(model_path) / "generation_config.json").get("eos_token_id")
    tokens = {tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])}
    return sorted(token for token in tokens if token is not None)
