"""A user's functions: finding them, calling them, and checking what they return."""

import asyncio
import importlib
import inspect
import logging
import os
import sys
import tempfile
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, Self

from .environment import SCRATCH_VARIABLE
from .errors import JobError
from .processes import exit_at_once

_PACKAGE = Path(__file__).parents[2]

log = logging.getLogger(__name__)


def holds_another_vime(folders: Sequence[str]) -> bool:
    """Whether these folders hold another package named vime, such as a checkout of upstream."""
    found = PathFinder.find_spec("vime", list(folders))
    return bool(found and found.origin and Path(found.origin).parent != _PACKAGE)


def add_python_path(folders: Sequence[str]) -> None:
    """Puts the folders first on the import path, for every name but vime."""
    sys.path[:0] = folders
    if holds_another_vime(folders):
        # This process has its vime already. One that a hook starts with multiprocessing's spawn has only the path.
        pinned = tempfile.mkdtemp(dir=os.environ.get(SCRATCH_VARIABLE))
        Path(pinned, "vime").symlink_to(_PACKAGE)
        sys.path.insert(0, pinned)


async def _nothing_to_close() -> None:
    pass


@dataclass(frozen=True)
class Hook:
    """A user's function, or a built-in one. Whatever it raises becomes a JobError that names it and the row."""

    name: str  # for messages: "the reward function my.score"
    function: Callable[..., Any]
    is_built_in: bool = False  # and so known never to block the event loop
    close: Callable[[], Awaitable[None]] = _nothing_to_close

    @classmethod
    def load(cls, kind: str, path: str) -> Self:
        module, _, attribute = path.rpartition(".")
        try:
            with _ending_forks():
                function = getattr(importlib.import_module(module), attribute)
        except (Exception, SystemExit) as error:
            log.debug(f"importing {path} raised", exc_info=True)
            cause = f"{type(error).__name__}: {error}{_import_hint(module, error)}"
            raise JobError(f"cannot import the {kind} {path}: {cause}") from None
        if not callable(function):
            raise JobError(f"the {kind} {path} is a {type(function).__name__}, not a function")
        return cls(f"the {kind} {path}", function)

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    async def __call__(self, origin: str, *args: Any, **kwargs: Any) -> Any:
        try:
            with _ending_forks():
                result = self.function(*args, **kwargs)
                result = await result if inspect.isawaitable(result) else result
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise JobError(
                f"{self._failure(origin, error)}: something that it awaited was cancelled. If episodes share a task, "
                "await it through asyncio.shield, since dynamic sampling cancels those that it does not need"
            ) from None
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:  # sys.exit and some libraries' time limits raise no Exception
            raise self._failure(origin, error) from None
        if not self.is_built_in:
            await asyncio.sleep(0)  # a stop can come between two calls that block
        return result

    def require_parameters(self, *names: str, **if_declared: Any) -> None:
        """Checks that it can be called with that many arguments, and with those of the keywords that it has."""
        try:
            signature = inspect.signature(self.function, follow_wrapped=False)
            signature.bind(*names, **{name: if_declared[name] for name in if_declared.keys() & signature.parameters})
        except TypeError:
            raise JobError(f"{self.name} has other parameters; make it take ({', '.join(names)})") from None
        except ValueError:  # compiled code may not say
            pass

    def call_plain(self, origin: str, *args: Any, **kwargs: Any) -> Any:
        """Calls a function that is not async."""
        try:
            with _ending_forks():
                return self.function(*args, **kwargs)
        except (Exception, SystemExit) as error:
            raise self._failure(origin, error) from None

    def _failure(self, origin: str, error: BaseException) -> JobError:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, JobError):
            return error
        log.debug(f"{self.name} raised", exc_info=error)
        cause = f"{type(error).__name__}: {error}"
        if not self.is_built_in:
            # The hook's own line says more than one deep in a library.
            frames = traceback.extract_tb(error.__traceback__)
            file = getattr(getattr(inspect.unwrap(self.function), "__code__", None), "co_filename", None)
            frame = next((frame for frame in reversed(frames) if frame.filename == file), frames[-1])
            cause += "" if frame.filename == __file__ else f" ({frame.filename}:{frame.lineno})"
        return JobError(f"{self.name} failed on {origin}: {cause}")


@contextmanager
def _ending_forks() -> Iterator[None]:
    """Exits a child that a hook has forked when it leaves the hook, so that it does not run on as a second driver."""
    pid, code = os.getpid(), 0
    try:
        yield
    except BaseException as error:
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            code = error.code or 0
        elif os.getpid() != pid:
            code = 1
            traceback.print_exc()
        raise
    finally:
        if os.getpid() != pid:
            exit_at_once(code)


def _import_hint(module: str, error: BaseException) -> str:
    missing = (error.name or "") if isinstance(error, ImportError) else ""
    is_not_found = isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{missing}.")
    if is_not_found and module.partition(".")[0] == "vime":
        return "; the name vime always means this package, so copy the function to a module of your own in python_path"
    if is_not_found:
        return _origin(missing.rpartition(".")[0]) or "; is its folder in python_path?"
    if isinstance(error, AttributeError) and error.obj is sys.modules.get(module):
        return _origin(module)
    if missing.partition(".")[0] in ("slime", "vime", "verl"):
        return "; docs/hooks.md shows how to port its imports"
    return ""


def _origin(name: str) -> str:
    """Says where a module was imported from, since another one may have the same name."""
    module = sys.modules.get(name)
    place = getattr(module, "__file__", None) or ", ".join(getattr(module, "__path__", ()))
    fix = "if you meant another, list its folder in python_path, and give it a name that no library has"
    return f"; {name} was found {f'at {place}' if place else 'in Python itself'}; {fix}" if module else ""
