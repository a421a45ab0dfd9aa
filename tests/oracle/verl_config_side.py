"""Composes verl's configs with Hydra itself, and starts nothing. It runs in .venv-verl, which has no vime.

Usage: verl_config_side.py QUESTIONS ANSWERS. A question has a config's folder and name, and the overrides.
"""

import json
import sys
from importlib.util import find_spec
from pathlib import Path

from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

VERL = Path(find_spec("verl").origin).parent


def answer(folder, name, overrides):
    # `++` also takes a key of an older verl. A config group cannot have it.
    words = [word if word.startswith("model_engine=") else f"++{word.lstrip('+')}" for word in overrides]
    with initialize_config_dir(str(VERL / folder), version_base=None):
        config = compose(name, [*words, f"hydra.searchpath=['file://{VERL}/trainer/config']"])
    return OmegaConf.to_container(config, resolve=True)


if __name__ == "__main__":
    questions, answers = map(Path, sys.argv[1:])
    answers.write_text(json.dumps([answer(**question) for question in json.loads(questions.read_text())]))
