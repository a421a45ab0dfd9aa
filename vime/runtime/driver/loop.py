"""The training loop."""

from vime.runtime.driver.archive import Archive
from vime.runtime.driver.evaluator import Evaluator
from vime.runtime.driver.handover import Handover
from vime.runtime.driver.learner import Learner
from vime.runtime.driver.saver import Saver
from vime.runtime.driver.stop import Stop
from vime.runtime.output.journal import Journal
from vime.runtime.rollout.scheduler import Scheduler


async def train(
    scheduler: Scheduler,
    learner: Learner,
    handover: Handover,
    saver: Saver,
    archive: Archive,
    evaluator: Evaluator,
    journal: Journal,
    stop: Stop,
) -> None:
    """Runs the remaining steps: generate, train, sync the weights, save and evaluate.

    A stop interrupts only the waits for the engines, when the trainer has a whole step that can be saved.
    """
    for step in learner.steps_to_do():
        with step.timing("rollout"):
            await stop.cancels(scheduler.fill())
        step.groups = scheduler.take()
        step.num_steps = scheduler.num_steps

        await saver.wait(step)  # for the previous step's checkpoint, which was written while the engines generated
        await archive.wait(step)
        with step.timing("sync"):
            await handover.devices_to_trainer()
        with step.timing("train"), archive.saving(step):
            await learner.train(step)

        if scheduler.has_lookahead:
            with step.timing("rollout"):
                step.metrics["lookahead_seconds"] = await stop.cancels_after_patience(scheduler.finish_lookahead())
        with step.timing("sync"):
            await handover.weights_to_engines(version=step.number)
        if saver.is_due(step):
            saver.begin(step)

        if evaluator.is_due(step):
            await stop.cancels(evaluator.evaluate(step))
        saver.keep_if_best(step)
        if step.is_last:
            await saver.wait(step)
        journal.record(*step.end())
