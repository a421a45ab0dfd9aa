"""Weight sync, and with colocation, the order in which trainer and engines take turns on the devices."""

from dataclasses import dataclass

from vime.runtime.driver.trainers import TrainerGroup
from vime.runtime.engines.pool import EnginePool
from vime.runtime.system.heartbeat import waiting_for


@dataclass(frozen=True)
class Handover:
    trainer: TrainerGroup
    engines: EnginePool
    is_colocated: bool

    async def devices_to_trainer(self) -> None:
        if self.is_colocated:
            await self.engines.sleep()
            await self.trainer.keep_on_device("everything")

    async def weights_to_engines(self, version: int) -> None:
        """Syncs the weights. Requests in flight pause, and go on with the new weights."""
        if self.is_colocated:
            await self.trainer.keep_on_device("weights")
            await self.engines.wake("weights")
        with waiting_for("sending weights to the engines"):
            async with self.engines.updating(version):
                await self.trainer.send_weights()
        if self.is_colocated:
            await self.trainer.keep_on_device("nothing")
            await self.engines.wake("kv_cache")
