"""`vime compile`."""

import argparse
from pathlib import Path

from vime.cli.changes import describe_changes
from vime.cli.common import add_overrides
from vime.cli.findings import checked_specs
from vime.compile.folder import Folder
from vime.compile.render import render
from vime.spec import InputError
from vime.spec.models import Job


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("specs", nargs="+", metavar="SPEC")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("generated"),
        metavar="DIR",
        help="where each job's folder goes (default: generated)",
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--check", action="store_true", help="write nothing; fail with a diff if the files differ")
    mode.add_argument("--force", action="store_true", help="overwrite files that were edited by hand")
    parser.add_argument("--all", action="store_true", help="with --check: also fail for a folder that no spec makes")
    add_overrides(parser)


def run(args: argparse.Namespace) -> int:
    if args.all and not args.check:
        raise InputError("--all goes with --check", exit_code=2)
    jobs = [spec.job for spec in checked_specs(args.specs, args.overrides)]
    try:
        folders = {Folder(args.output / job.name, render(job)): job for job in jobs}
        if args.check:
            _check(folders, args.output if args.all else None)
        else:
            _write(folders, args.force)
    except OSError as error:
        raise InputError(f"cannot use {args.output}: {error}; no job's folder was left half written") from None
    return 0


def _check(folders: dict[Folder, Job], parent: Path | None) -> None:
    problems = []
    for folder, job in folders.items():
        if drift := folder.drift():
            _print_changes(folder, job)
            print(drift if folder.path.exists() else "", end="")
            problems.append(f"{folder.path} is {'stale' if folder.path.exists() else 'missing'}; run `vime compile`")
    made = {folder.path for folder in folders}
    for path in sorted(parent.glob("[!.]*")) if parent else []:
        if path.is_dir() and path not in made:
            problems.append(f"none of the specs makes {path}; remove it, or name its spec too")
    if problems:
        raise InputError("\nerror: ".join(problems))
    print(f"{len(folders)} compiled {'job is' if len(folders) == 1 else 'jobs are'} up to date")


def _write(folders: dict[Folder, Job], force: bool) -> None:
    if not force and (edited := [path for folder in folders for path in folder.hand_edits()]):
        listed = "".join(f"\n  {path}" for path in edited)
        raise InputError(
            f"nothing was written, since these files were edited or added by hand:{listed}\n"
            "move the change into the spec, then overwrite them with --force"
        )
    for folder, job in folders.items():
        if folder.is_stale:
            _print_changes(folder, job)
            folder.write()
            print(f"wrote {folder.path}; {folder.path / 'README.md'} says how to start it")
        else:
            print(f"unchanged {folder.path}")


def _print_changes(folder: Folder, job: Job) -> None:
    if folder.present and (lines := describe_changes(folder.path, job)):
        print(f"{job.name} changes:", *lines, sep="\n  ")
