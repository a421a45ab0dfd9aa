"""The CPU's transports as weight-transfer backends of vLLM, in place of `hccl` and `npu_ipc`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm.distributed.weight_transfer.base import WeightTransferEngine

from vime.runtime.transports import gloo, shared_memory
from vime.runtime.transports.base import NamedTensors, announced

LoadWeights = Callable[[NamedTensors], None]


@dataclass
class Bucket:
    names: list[str]
    dtype_names: list[str]
    shapes: list[list[int]]


class Receiver(WeightTransferEngine):
    def shutdown(self) -> None:
        """Nothing here outlives the process."""

    @staticmethod
    def trainer_send_weights(iterator: Any, trainer_args: Any) -> None:
        raise NotImplementedError("trainers send through vime.runtime.transports, without importing vLLM")


class GlooReceiver(Receiver):
    @dataclass
    class Group:
        master_address: str
        master_port: int
        rank_offset: int
        world_size: int

    @dataclass
    class Update(Bucket):
        packed: bool = False

    init_info_cls, update_info_cls = Group, Update

    def init_transfer_engine(self, info: Group) -> None:
        rank = info.rank_offset + self.parallel_config.rank
        self.group = gloo.join_group(info.master_address, info.master_port, rank, info.world_size)

    def receive_weights(self, update: Update, load_weights: LoadWeights) -> None:
        if update.packed:
            raise ValueError("the gloo backend does not take packed tensors")
        load_weights(gloo.receive(self.group, **announced(vars(update))))


class SharedMemoryReceiver(Receiver):
    @dataclass
    class Nothing:
        pass

    @dataclass
    class Update(Bucket):
        handle: str

    init_info_cls, update_info_cls = Nothing, Update

    def init_transfer_engine(self, info: Nothing) -> None:
        """Each update brings its own handle."""

    def receive_weights(self, update: Update, load_weights: LoadWeights) -> None:
        load_weights(shared_memory.receive(update.handle, **announced(vars(update))))
