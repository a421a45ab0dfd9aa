"""`vime export`."""

import argparse
import os
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from vime.cli.common import require_extra
from vime.runtime.output.paths import Output
from vime.spec.models.values import Size


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", type=Path, metavar="OUTPUT", help="a job's output folder")
    parser.add_argument("-o", dest="folder", type=Path, required=True, metavar="DIR", help="where the model goes")
    parser.add_argument("--step", type=_step, metavar="N|best", help="which checkpoint (default: the newest)")
    parser.add_argument(
        "--shard-size",
        type=_size,
        default="4GiB",
        metavar="SIZE",
        help="the size of a weights file, which limits the memory used (default: 4GiB)",
    )
    parser.add_argument("--model", metavar="DIR", help="the starting model, if it is not at the job's model.path")
    parser.add_argument("--weights", metavar="DIR", help="where model.weights is now, if the export needs it")
    parser.add_argument("--chat-template", metavar="FILE", help="where model.chat_template is now")
    parser.add_argument(
        "--accept-changes", action="store_true", help="export even if these differ from what the run started with"
    )


def _step(text: str) -> int | str:
    if text != "best" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a step's number nor best")
    return text if text == "best" else int(text)


def _size(text: str) -> int:
    try:
        return TypeAdapter(Size).validate_python(text)
    except ValidationError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size with a unit, such as 500MiB") from None


def run(args: argparse.Namespace) -> int:
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # torch-npu fails to load without an NPU's driver
    try:
        from vime.runtime.driver.export import export
    except ModuleNotFoundError:  # not asked beforehand, since Ray need not be there
        require_extra("runtime")
        raise
    folders = {"model.path": args.model, "model.weights": args.weights}
    given = {key: path and os.path.abspath(path) for key, path in folders.items()}
    given["model.chat_template"] = args.chat_template
    model = {key: value for key, value in given.items() if value}
    step = export(Output(args.output), args.step, args.folder, args.shard_size, model, args.accept_changes)
    print(f"wrote step {step} to {args.folder}")
    return 0
