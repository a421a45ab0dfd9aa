"""The spec's keys. The same models read a YAML spec and a compiled job.json."""

from vime.spec.models.job import Job

__all__ = ["Job"]
