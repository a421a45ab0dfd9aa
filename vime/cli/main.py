"""The `vime` command. Only the chosen command's module is imported, so each starts quickly."""

import argparse
import atexit
import gc
import importlib
import io
import keyword
import os
import sys
from collections.abc import Sequence

from vime import __version__
from vime.runtime.system.errors import JobError
from vime.runtime.system.processes import collect_rarely
from vime.spec import InputError

# Each module has `configure(parser)` and `run(args) -> exit code`.
COMMANDS = {
    "lint": "report every mistake in specs",
    "show": "print a spec with every default filled in",
    "plan": "show each device's role, with memory, ports and batch sizes",
    "init": "print a spec to start from",
    "import": "turn a vime, slime or verl launch script into a spec",
    "schema": "print the spec's JSON Schema, for editors",
    "explain": "explain a lint rule",
    "compile": "lint specs, then write their launch scripts",
    "run": "compile a one-node job and start it on this machine",
    "rehearse": "run a job in miniature on this machine's CPU, or on its NPUs",
    "score": "try a spec's reward on files of responses, without the model",
    "doctor": "check a node's software, devices and files before a launch",
    "report": "write one HTML page of a run, or of several side by side",
    "export": "turn a checkpoint into a Hugging Face model, on a CPU",
    "status": "show a run's state and progress",
    "supervisor": "used by the generated scripts: start or stop one node of a compiled job",
}
# These end within a moment, start no process and run none of a user's code.
_SPEC_COMMANDS = ("lint", "show", "plan", "schema", "explain", "compile")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. Without `argv`, vime owns the process and tunes it for the command."""
    words = list(sys.argv[1:] if argv is None else argv)
    command = words[0] if words else ""
    if argv is None:
        _tune_process(command)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a user's text may not fit the terminal's encoding
    parser = _parser(command)
    if not words:
        parser.print_help(sys.stderr)
        return 2
    args = parser.parse_args(words)
    try:
        exit_code: int = args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader closed the pipe, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (InputError, JobError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    return exit_code


def _tune_process(command: str) -> None:
    collect_rarely()
    if command in _SPEC_COMMANDS:
        # Otherwise Python would search every imported module for cycles as it exits.
        atexit.register(gc.freeze)
        # Plugins only observe validation, and finding them reads the metadata of every installed package.
        os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")


def _parser(chosen: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="vime", description="RL training jobs for Ascend NPUs, from a YAML spec.")
    parser.add_argument("--version", action="version", version=f"vime {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name == chosen:
            module = importlib.import_module(f"vime.cli.{name}{'_' * keyword.iskeyword(name)}")
            module.configure(command)
            command.set_defaults(run=module.run)
    return parser
