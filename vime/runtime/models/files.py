"""Finds a model's files on this node."""

from functools import cache
from pathlib import Path

from vime.runtime.system.errors import JobError, located
from vime.spec.models.inputs import is_folder

_MODEL_FILES = ["*.json", "*.safetensors", "*.txt", "*.jinja", "*.model", "*.tiktoken", "*.py"]
_LICENCE_FILES = ["LICEN[CS]E*", "NOTICE*", "USE_POLICY*"]


@cache
def model_folder(path: str) -> Path:
    """The folder that `model.path`, `model.weights` or `model.reference` names, downloaded if need be."""
    if is_folder(path):
        if not Path(path).is_dir():
            raise JobError(f"the model folder {located(path)} does not exist on this node; check `model` in the spec")
        return Path(path).absolute()
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    try:
        return Path(snapshot_download(path, allow_patterns=_MODEL_FILES + _LICENCE_FILES, ignore_patterns=["*/*"]))
    except Exception as error:
        raise JobError(
            f"cannot get the model {path} from the Hugging Face hub ({str(error).splitlines()[0]}); "
            f"if it is a folder, write ./{path}"
        ) from None
