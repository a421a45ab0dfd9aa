"""Where vLLM and vLLM-Ascend put the workers of an engine, given our arguments and variables for each of its nodes."""

import contextlib
import copy
import json
import os
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.v1.engine.utils import set_device_control_env_var

from tests.ascend.engines import physical_device, stock
from vime.runtime.devices.ascend.device import AscendDevice
from vime.runtime.devices.ascend.vllm import VISIBLE_DEVICES
from vime.runtime.engines import vllm as vllm_engine
from vime.runtime.engines.vllm_plugin.serve import parse

ADDRESS = "127.0.0.1"


def workers(compiled):
    """For the last engine, each worker's place by its rank among the receivers of weights: (node, physical device)."""
    engine, places = compiled.layout.engines[-1], {}
    for node_rank, part in enumerate(engine.parts):
        launch = AscendDevice(compiled, part.node).engine_launch(engine)
        words, env = vllm_engine.command(compiled, engine, ADDRESS, launch, node_rank)
        arguments = parse(words[-2], json.loads(words[-1]))
        arguments.model = arguments.model_tag
        with mock.patch.dict(os.environ, launch.env | env):
            config = AsyncEngineArgs.from_cli_args(arguments).create_engine_config(headless=arguments.headless)
            for rank, device in _workers_of_a_node(config):
                assert rank not in places
                places[rank] = (part.node, device)
    return [places[rank] for rank in range(len(places))]


def _workers_of_a_node(config):
    """As vLLM starts them: a process for each data-parallel rank, and under it the node's share of that rank."""
    given = config.parallel_config
    has_cores = given.data_parallel_size > 1 and not given.node_rank_within_dp
    for local_index in range(given.data_parallel_size_local):
        parallel = copy.copy(given)
        parallel.data_parallel_index += local_index
        with (
            mock.patch.object(type(current_platform), "device_control_env_var", VISIBLE_DEVICES),
            set_device_control_env_var(config, local_index) if has_cores else contextlib.nullcontext(),
        ):
            for local_rank in range(parallel.local_world_size):
                parallel.rank = parallel.local_world_size * parallel.node_rank_within_dp + local_rank
                yield _receiver_rank(parallel), _bound_device(config, parallel, local_rank)


def _bound_device(config, parallel, local_rank):
    worker = mock.Mock(vllm_config=config, parallel_config=parallel, local_rank=local_rank)
    worker.cache_config.gpu_memory_utilization = 0
    with (
        mock.patch.object(stock, "MemorySnapshot", lambda: SimpleNamespace(total_memory=0, free_memory=0)),
        mock.patch.object(stock, "set_random_seed"),
        mock.patch.object(torch.npu, "device_count", lambda: len(os.environ[VISIBLE_DEVICES].split(","))),
        mock.patch.object(torch.npu, "set_device", lambda device: torch.ops.stand_in.bind(device.index)),
    ):
        stock.NPUWorker._init_device(worker)
    return int(physical_device(torch.npu.current_device()))


def _receiver_rank(parallel):
    from vllm_ascend.distributed.weight_transfer.hccl_engine import HCCLWeightTransferEngine as Receiver

    with mock.patch.object(Receiver, "_stateless_init_process_group") as join:
        Receiver.init_transfer_engine(SimpleNamespace(parallel_config=parallel), mock.Mock(rank_offset=0))
    return join.call_args.args[2]
