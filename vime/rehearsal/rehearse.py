"""A rehearsal from start to end."""

from collections import Counter
from pathlib import Path

from vime.rehearsal import cpu, stand_ins
from vime.rehearsal.hook import SETTINGS_VARIABLE, STAND_IN_REWARD, Record, Settings
from vime.rehearsal.launch import Launch, Say
from vime.rehearsal.miniature import Miniature
from vime.rehearsal.proof import Proof, take_records
from vime.rehearsal.shrink import DEGREES, STEPS, shrink
from vime.rehearsal.table import Rows, Table
from vime.rehearsal.tiny_model import use_tiny_model
from vime.runtime.errors import JobError
from vime.runtime.supervisor.network import reserved_port_block
from vime.spec.layout import Layout
from vime.spec.models import Job
from vime.spec.models.inputs import CustomReward


def derive(job: Job, folder: Path, calls_urls: bool) -> Miniature:
    mini = Miniature(job, folder)
    shrink(mini)
    stand_ins.keep_to_this_machine(mini)
    stand_ins.use_data(mini, calls_urls)
    stand_ins.wrap_generation(mini)
    use_tiny_model(mini)
    cpu.move_to_cpu(mini)
    return mini


def compile_launches(mini: Miniature, port_base: int) -> tuple[Launch, Launch]:
    """The first steps, and the resume. Its prompts may be longer than its small micro-batches."""
    both = {"cluster.ports.base": port_base, "cluster.dashboard": False, "lint.ignore": ["token-budget"]}
    return (
        Launch.compile(mini.spec(both), mini.folder / "start"),
        Launch.compile(mini.spec(both | {"train.steps": STEPS + 1}), mini.folder / "resume"),
    )


def rehearse(job: Job, folder: Path, calls_urls: bool, say: Say) -> Table:
    """Raises a JobError that names the cause."""
    cpu.require_backends(job)
    mini = derive(job, folder, calls_urls)
    settings = Settings.model_validate_json(mini.changes["env"][SETTINGS_VARIABLE])
    try:
        with reserved_port_block() as port_base:
            _perform(mini, settings, *compile_launches(mini, port_base), say)
    except JobError as error:
        note = f"\nThe data was not the job's: {data}" if (data := mini.table.replaced.get("data")) else ""
        raise JobError(f"{error}{note}") from None
    return mini.table


def _perform(mini: Miniature, settings: Settings, start: Launch, resume: Launch, say: Say) -> None:
    say("trying the data, the hooks and the engine's arguments")
    start.preflight()
    take_records(settings.records)

    say(f"launching for {STEPS} steps, an evaluation and a save")
    start.run(say)
    records, proof = take_records(settings.records), Proof.after_first_launch(start.job)
    proved = {"weight sync": proof.of_weight_sync(records)}

    say("launching again, to resume")
    resume.run(say)
    proved["resume"] = proof.of_resume(take_records(settings.records))
    proved["logprob_gap"] = proof.of_logprob_gap(settings.generate not in (None, "multi_agent"))
    ran = features(start.job) | _what_hooks_did(start.job, settings, records)
    mini.table.exercised = ran | mini.table.exercised | proved


def features(job: Job) -> Rows:
    train, rollout = job.train, job.rollout
    trainer = {
        train.backend: True,
        "data parallelism": Layout.of(job).data_parallel > 1,
        **{f"{name} parallelism": getattr(train.parallel, name) > 1 for name in DEGREES},
        "sequence parallelism": train.parallel.sequence,
        f"{train.recompute} recomputation": train.recompute != "none",
        "a reference model": job.algorithm.kl_loss_coef,
        **{f"{name} offload": is_on for name, is_on in train.offload},
        "overlap": train.overlap,
    }
    engines = {
        rollout.backend: True,
        job.placement: True,
        "tensor parallelism": rollout.devices_per_engine > 1,
        "expert parallelism": rollout.expert_parallel,
    }
    return {
        "launch": "lint, compile, launch.sh and Ray; an evaluation; a final model that transformers loads",
        "trainer": ", ".join(feature for feature, is_on in trainer.items() if is_on),
        "engines": ", ".join(feature for feature, is_on in engines.items() if is_on),
    }


def _what_hooks_did(job: Job, settings: Settings, records: list[Record]) -> Rows:
    calls = [record for record in records if not record.is_evaluation]
    rewards = [reward for call in calls for reward in call.rewards]
    name = (job.reward.function or "the URL") if isinstance(job.reward, CustomReward) else job.reward
    rows = {}
    if rewards and name != STAND_IN_REWARD:
        rows["reward"] = f"{name}: {len(rewards)} samples, rewarded from {min(rewards):g} to {max(rewards):g}"
    if settings.generate:
        roles = Counter(role for call in calls for role in call.roles)
        by_role = "".join(f", {count} as {role}" for role, count in roles.items())
        rows["generation"] = f"{settings.generate}: {len(calls)} calls made {len(rewards)} samples{by_role}"
    return rows
