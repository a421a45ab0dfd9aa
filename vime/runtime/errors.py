"""The error that a user is meant to read."""


class JobError(Exception):
    """The job cannot go on. The message names the cause and the fix, and is shown without a traceback."""


class CrashError(JobError):
    """A process of the job died. Unlike a wrong setting, starting again may get past it."""
