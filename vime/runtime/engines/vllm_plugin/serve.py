"""`vllm serve`, with its arguments as one JSON map.

Only vLLM's own parser knows which names exist and how each is written. By default it takes a misspelt name
for an abbreviation, and answers a wrong value with pages of usage.
"""

import argparse
import difflib
import json
import os
import signal
import sys
import time
from typing import Any

from vime.runtime.engines.vllm_plugin.middleware import read_secret
from vime.runtime.engines.vllm_plugin.stores import bind_stores
from vime.runtime.system.errors import JobError
from vime.runtime.system.network import listen


def main(model: str, arguments: dict[str, Any]) -> None:
    read_secret()  # the middleware would notice a missing one only after the model has loaded
    if not arguments.get("headless"):
        # vLLM would share a taken port with another vLLM, and each would get some of the other's requests.
        listen(arguments["host"], arguments["port"]).close()
    _kill_workers_on_exit()
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.entrypoints.serve.utils.api_utils import cli_env_setup

    cli_env_setup()
    bind_stores()
    args = parse(model, arguments)
    ServeSubcommand().validate(args)
    ServeSubcommand.cmd(args)


def _kill_workers_on_exit() -> None:
    """Forks a watchdog. If the server is killed, vLLM's other processes would otherwise keep their devices."""
    server = os.getpid()
    if os.getpgrp() == server and os.fork() == 0:
        while os.getppid() == server:
            time.sleep(0.5)
        os.killpg(server, signal.SIGKILL)


def parse(model: str, arguments: dict[str, Any]) -> argparse.Namespace:
    from vllm.entrypoints.openai.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = make_arg_parser(FlexibleArgumentParser())
    parser.error = _refuse
    options = {
        flag.removeprefix("--").replace("-", "_"): action
        for action in parser._actions
        for flag in action.option_strings
        if flag.startswith("--") and flag != "--help"
    }
    words = [model]
    for name, value in arguments.items():
        if name not in options:
            nearest = difflib.get_close_matches(name, options, n=1)
            _refuse(f"it has no argument {name}" + (f" (did you mean {nearest[0]}?)" if nearest else ""))
        words += _command_line(options[name], "--" + name.replace("_", "-"), value)
    args: argparse.Namespace = parser.parse_args(words)
    return args


def _command_line(action: argparse.Action, flag: str, value: Any) -> list[str]:
    if isinstance(value, bool) and action.nargs in (0, "?"):
        opposite = [other for other in action.option_strings if other.startswith("--") and other != flag]
        if value:
            return [flag]
        return opposite if isinstance(action, argparse.BooleanOptionalAction) else []
    if action.nargs == 0:
        _refuse(f"{flag} is a switch, so it takes true or false, not {_text(value)}")
    if isinstance(value, list) and isinstance(action, argparse._AppendAction):
        return [f"{flag}={_text(item)}" for item in value]
    if isinstance(value, list) and action.nargs in ("+", "*"):
        return [flag, *map(_text, value)]
    return [f"{flag}={_text(value)}"]


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _refuse(problem: str) -> None:
    raise JobError(f"vLLM refuses rollout.engine_args: {problem}. `vllm serve --help=all` lists what it takes")


if __name__ == "__mp_main__":  # a process that vLLM spawns. Its data-parallel ranks meet before they load plugins
    bind_stores()
elif __name__ == "__main__":
    try:
        main(sys.argv[1], json.loads(sys.argv[2]))
    except JobError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
