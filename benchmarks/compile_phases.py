"""Runs vime with this script's arguments, and prints each phase's CPU seconds as a last line of JSON."""

import gc
import importlib
import json
import time
from collections import defaultdict
from typing import Any

# pydantic would load these modules when vime defines its first model.
_LIBRARIES = ("yaml", "jinja2", "pydantic.main", "pydantic.fields", "pydantic._internal._generate_schema")


def main() -> None:
    seconds = defaultdict(float, {"Starting Python": time.process_time()})

    def end(phase: str) -> None:
        """Gives `phase` all the time so far that no other has."""
        seconds[phase] = time.process_time() - sum(seconds.values())

    gc.disable()  # vime itself rarely collects
    for library in _LIBRARIES:
        importlib.import_module(library)
    end("Importing pydantic, PyYAML and Jinja2")
    construction, jinja2 = map(importlib.import_module, ("pydantic._internal._model_construction", "jinja2"))
    _time_calls(construction, "complete_model_class", seconds, "Building the models' schemas")
    _time_calls(jinja2.Environment, "compile", seconds, "Compiling the templates")
    cli, _ = map(importlib.import_module, ("vime.cli.main", "vime.cli.compile"))
    end("Importing vime")
    if exit_code := cli.main():
        raise SystemExit(exit_code)
    end("Loading, linting, rendering and writing")
    print(json.dumps(seconds))


def _time_calls(owner: object, name: str, seconds: dict[str, float], phase: str) -> None:
    function = getattr(owner, name)

    def timed(*args: Any, **kwargs: Any) -> Any:
        start = time.process_time()
        result = function(*args, **kwargs)
        seconds[phase] += time.process_time() - start
        return result

    setattr(owner, name, timed)


if __name__ == "__main__":
    main()
