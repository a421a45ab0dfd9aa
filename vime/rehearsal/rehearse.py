"""Runs a rehearsal from start to end."""

import re
from pathlib import Path

from vime.rehearsal import cpu, stand_ins
from vime.rehearsal.cpu import replace_missing_backends
from vime.rehearsal.exercised import features, what_hooks_did
from vime.rehearsal.hook import SETTINGS_VARIABLE, Settings
from vime.rehearsal.launch import Launch, Say
from vime.rehearsal.miniature import Miniature, Table
from vime.rehearsal.proof import Proof, proof_of_evaluation, take_records
from vime.rehearsal.shrink import STEPS, shrink
from vime.rehearsal.stand_ins import keep_to_this_machine
from vime.rehearsal.tiny_model import use_tiny_model
from vime.runtime.system.errors import JobError
from vime.runtime.system.network import reserved_port_block
from vime.spec.models import Job


def derive(job: Job, folder: Path, calls_urls: bool, replies: Path | None = None) -> Miniature:
    mini = Miniature(job, folder)
    replace_missing_backends(mini)
    shrink(mini)
    keep_to_this_machine(mini)
    stand_ins.use_data(mini, calls_urls)
    stand_ins.wrap_generation(mini, replies)
    use_tiny_model(mini)
    cpu.move_to_cpu(mini)
    return mini


def compile_launches(mini: Miniature, port_base: int) -> tuple[Launch, Launch]:
    """Compiles the first launch and the resume. Their prompts may be longer than their small micro-batches."""
    both = {"cluster.ports.base": port_base, "cluster.dashboard": False, "lint.ignore": ["token-budget"]}
    return (
        Launch.compile(mini.spec(both), mini.folder / "start"),
        Launch.compile(mini.spec(both | {"train.steps": (STEPS + 1) * mini.job.trains}), mini.folder / "resume"),
    )


def rehearse(job: Job, folder: Path, calls_urls: bool, say: Say, replies: Path | None = None) -> Table:
    return run_miniature(derive(job, folder, calls_urls, replies), say)


def run_miniature(mini: Miniature, say: Say) -> Table:
    """Runs both launches and their checks. Raises a JobError that names the cause of a failure."""
    settings = Settings.model_validate_json(mini.changes["env"][SETTINGS_VARIABLE])
    try:
        with reserved_port_block() as port_base:
            _launch_and_check(mini, settings, *compile_launches(mini, port_base), say)
    except JobError as error:
        made_up = (text for topic, text in mini.table.replaced.items() if re.fullmatch(r"data( [\w.-]+)?", topic))
        note = "".join(f"\nThe data was not the job's: {text}" for text in made_up)
        raise JobError(f"{error}{note}") from None
    return mini.table


def _launch_and_check(mini: Miniature, settings: Settings, start: Launch, resume: Launch, say: Say) -> None:
    say("trying the data, the hooks and the engine's arguments")
    start.preflight()
    take_records(settings.records)
    if start.job.rollout.has_conversations:
        mini.table.episode = settings.picture.read_text("utf-8")

    if not start.job.trains:
        say("launching, to evaluate")
        start.run(say)
        proved = {"evaluation": proof_of_evaluation(start.job, records := take_records(settings.records))}
        mini.table.exercised = what_hooks_did(start.job, settings, records) | mini.table.exercised | proved
        return

    say(f"launching for {STEPS} steps, an evaluation and a save")
    start.run(say)
    records, proof = take_records(settings.records), Proof.after_first_launch(start.job)
    proved = {"weight sync": proof.of_weight_sync(records)}

    say("launching again, to resume")
    resume.run(say)
    proved["resume"] = proof.of_resume(take_records(settings.records))
    proved["logprob_gap"] = proof.of_logprob_gap(settings.generate not in (None, "multi_agent"))
    ran = features(start.job) | what_hooks_did(start.job, settings, records)
    mini.table.exercised = ran | mini.table.exercised | proved
