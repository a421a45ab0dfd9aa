"""Reads and writes job.json, which the compiler passes to the runtime."""

import json
import os
from typing import Self

from pydantic import ValidationError

from vime import __version__
from vime.spec import InputError
from vime.spec.models import Job
from vime.spec.models.base import Section
from vime.spec.models.defaults import with_defaults
from vime.spec.planning.layout import Layout

FORMAT_VERSION = 1
_WHICH_FILE = "give generated/NAME/job.json, which `vime compile` writes"


class JobFileError(InputError):
    """A job.json cannot be used."""


class JobFile(Section):
    format_version: int
    vime_version: str
    job: Job
    layout: Layout

    @classmethod
    def of(cls, job: Job) -> Self:
        return cls(format_version=FORMAT_VERSION, vime_version=__version__, job=job, layout=Layout.of(job))

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        try:
            with open(path, encoding="utf-8") as file:
                data = json.load(file)
            if (version := data["format_version"]) != FORMAT_VERSION:
                raise JobFileError(
                    f"{path} has format {version}, and vime {__version__} reads format {FORMAT_VERSION}; "
                    f"install vime {data['vime_version']}, which compiled it"
                )
            stored = cls.model_validate(data)
            return stored.model_copy(update={"job": with_defaults(stored.job)})  # for keys newer than the file
        except OSError as error:
            raise JobFileError(f"cannot read {path}: {error.strerror}; {_WHICH_FILE}") from None
        except (ValidationError, ValueError, KeyError, TypeError) as error:
            if os.path.basename(path) != "job.json":
                raise JobFileError(f"{path} is not a compiled job; {_WHICH_FILE}") from None
            cause = " ".join(str(error).split())[:200]
            raise JobFileError(f"{path} is not a compiled job ({cause}); compile the spec again") from None

    def to_json(self) -> str:
        return json.dumps(self.model_dump(mode="json", exclude_none=True), indent=2, ensure_ascii=False) + "\n"
