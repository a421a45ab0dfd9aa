"""The training loop."""

from vime.runtime.algorithm.schedule import learning_rate
from vime.runtime.algorithm.step import train_step
from vime.runtime.metrics import Metrics, rollout_metrics, timing
from vime.runtime.run import Run


async def train(run: Run) -> None:
    await run.hand_weights_to_engines()
    if run.is_step_unfinished():
        await run.finish_step([])

    for step in range(run.step + 1, run.num_steps + 1):
        metrics: Metrics = {"step": step}
        with timing(metrics, "rollout"):
            groups = await run.sample(step)
        metrics |= rollout_metrics(groups)

        with timing(metrics, "sync"):
            await run.hand_devices_to_trainer()
        async with run.sampling_ahead(step + 1, metrics):
            with timing(metrics, "train"):
                lr = learning_rate(run.job.train.optimizer, step, run.num_steps)
                metrics |= await train_step(run.trainer, run.compiled, groups, lr)
        run.step, run.metrics = step, metrics

        if run.is_checkpoint_due():
            with timing(metrics, "save"):
                await run.save_checkpoint()
        with timing(metrics, "sync"):
            await run.hand_weights_to_engines()
        await run.finish_step(groups)

    await run.write_model()
