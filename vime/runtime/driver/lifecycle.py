"""What comes before and after the training loop: building its parts, the checks at a start, and the last save."""

import asyncio
import logging
from contextlib import closing

from vime.runtime.driver import agreement
from vime.runtime.driver.archive import Archive
from vime.runtime.driver.evaluator import Evaluator
from vime.runtime.driver.guards import why_not_filled
from vime.runtime.driver.handover import Handover
from vime.runtime.driver.inputs import Inputs
from vime.runtime.driver.learner import Learner
from vime.runtime.driver.loop import train
from vime.runtime.driver.saver import Saver
from vime.runtime.driver.step import Step
from vime.runtime.driver.stop import Stop
from vime.runtime.driver.trainers import TrainerGroup
from vime.runtime.engines.pool import EnginePool
from vime.runtime.output.checkpoints.lookahead import load_lookahead
from vime.runtime.output.checkpoints.manifest import Manifest
from vime.runtime.output.checkpoints.resume import noting_hook_changes
from vime.runtime.output.journal import Journal
from vime.runtime.output.metrics import Metrics, drop_metrics_after, read_metrics
from vime.runtime.output.paths import Output
from vime.runtime.rollout.buffer import Buffer
from vime.runtime.rollout.scheduler import Scheduler, StepNotFilled
from vime.runtime.system.errors import JobError, JobStopped
from vime.runtime.system.records import update_status
from vime.runtime.system.verdict import Verdict
from vime.spec.job_file import JobFile
from vime.spec.models import Job

# A stop waits this long for the next step's samples. Without them, the resumed run differs from an unbroken one.
LOOKAHEAD_PATIENCE_SECONDS = 30

log = logging.getLogger(__name__)


async def run_job(
    compiled: JobFile,
    inputs: Inputs,
    trainer: TrainerGroup,
    engines: EnginePool,
    journal: Journal,
    start: Manifest,
    stop_request: asyncio.Event,
) -> Verdict:
    """Trains from `start` until the job ends or is stopped. The trainer and the engines are already running."""
    job, output = compiled.job, journal.output
    start = noting_hook_changes(start, job)
    update_status(output.root, changes=start.accepted_changes)
    for change in start.accepted_changes:
        log.info(f"changed: {change}")
    earlier = read_metrics(output.metrics)
    written = next((line for line in earlier if line["step"] == start.step), {})

    scheduler = _resumed_scheduler(job, inputs, engines, start)
    restored = Step.restored(start.step, scheduler.num_steps, start.metrics | written)
    learner = Learner(compiled, trainer, restored, earlier)
    handover = Handover(trainer, engines, job.is_colocated)
    saver = Saver(job, start, trainer, scheduler, journal)
    archive = Archive(job, journal)
    evaluator = Evaluator(inputs, scheduler, archive)
    stop = Stop(stop_request, LOOKAHEAD_PATIENCE_SECONDS if job.checkpoint else 0)
    try:
        with closing(archive), closing(scheduler):
            await handover.weights_to_engines(start.step)
            await _require_same_model(compiled, scheduler, handover, stop)
            await _complete_metrics(learner.trained, written, evaluator, journal, stop)
            saver.keep_if_best(learner.trained)
            await train(scheduler, learner, handover, saver, archive, evaluator, journal, stop)
    except JobStopped:
        return Verdict("stopped", await saver.save_at_stop(learner.trained))
    except StepNotFilled as error:
        cause = why_not_filled(job, learner.trained.number + 1, error.groups)
        await saver.wait(learner.trained)
        await handover.devices_to_trainer()
        raise JobError(f"{cause}\n{await saver.save_everything(learner.trained)}") from None
    finally:
        await saver.wait_after_failure(learner.trained)
    saver.prune()
    await handover.devices_to_trainer()
    await saver.write_model(learner.trained)
    return Verdict("succeeded", f"{learner.trained.number} steps are done; the model is in {output.model}")


async def run_evaluation(inputs: Inputs, engines: EnginePool, journal: Journal, stop_request: asyncio.Event) -> Verdict:
    """The whole of a job with `train.steps: 0`. The engines have loaded the weights themselves."""
    scheduler = Scheduler(inputs.episodes_on(engines), inputs.source, Buffer(inputs.job, 0), steps_done=0)
    archive, step = Archive(inputs.job, journal), Step(0, num_steps=0)
    try:
        with closing(archive), closing(scheduler):
            await Stop(stop_request, 0).cancels(Evaluator(inputs, scheduler, archive).evaluate(step))
    except JobStopped:
        return Verdict("stopped", "the evaluation was not finished")
    journal.record(*step.end())
    return Verdict("succeeded", f"the evaluation is done; its scores are in {journal.output.metrics}")


def _resumed_scheduler(job: Job, inputs: Inputs, engines: EnginePool, start: Manifest) -> Scheduler:
    """Builds the scheduler at `start`, with the checkpoint's samples for the next step unless the job has changed."""
    saved = Output.of(job).checkpoint(start.step)
    is_unchanged = start.step and Manifest.read(saved).accepted_changes == start.accepted_changes
    buffer = Buffer(job, start.data_position, load_lookahead(saved, start.step - 1) if is_unchanged else [])
    filtered_share = start.metrics.get("filtered_groups", 0)
    return Scheduler(inputs.episodes_on(engines), inputs.source, buffer, start.step, filtered_share)


async def _require_same_model(compiled: JobFile, scheduler: Scheduler, handover: Handover, stop: Stop) -> None:
    """Checks that the engines and the trainer agree on the log-probabilities of a few short responses."""
    job, source = compiled.job, scheduler.source.starting_at(0)
    prompts = [source.draw().tokens for _ in range(agreement.PROMPTS)]
    drawing = agreement.draw_probe(job, handover.engines, prompts, scheduler.episodes.codec.stop_tokens)
    probe = await stop.cancels(drawing)
    await handover.devices_to_trainer()
    await agreement.require_agreement(compiled, handover.trainer, probe)
    if handover.is_colocated:
        await handover.weights_to_engines(handover.engines.version)


async def _complete_metrics(step: Step, written: Metrics, evaluator: Evaluator, journal: Journal, stop: Stop) -> None:
    """Writes what metrics.jsonl lacks for the step that a start begins at: its line, or an evaluation that is due."""
    lacks_scores = evaluator.is_due(step) and any(f"eval/{name}" not in written for name in evaluator.inputs.eval_sets)
    if lacks_scores:
        await stop.cancels(evaluator.evaluate(step))
    if lacks_scores or (step.number and not written):
        journal.require_ownership()
        drop_metrics_after(journal.output.metrics, step.number - 1)
        journal.record(*step.end())
