"""vLLM-Ascend's worker, with fixes to its sampler, its weight updates and its sleep."""

import os
from typing import Any

import torch_npu
from torch import Tensor
from vllm_ascend.distributed.weight_transfer import npu_ipc_engine
from vllm_ascend.ops import rotary_embedding
from vllm_ascend.ops.fused_moe import moe_comm_method
from vllm_ascend.sample import sampler
from vllm_ascend.worker.worker import NPUWorker

from vime.runtime.devices.ascend.vllm.sampling import BatchedSampler
from vime.runtime.devices.vllm_log_probs import report_log_probs_before_truncation
from vime.runtime.transports.vllm_api.receiving import OwnWeights, expert_layers, receive_whole_buckets
from vime.spec.families.tensors import ROUTER_BIAS


class AscendWorker(OwnWeights, NPUWorker):
    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        report_log_probs_before_truncation(self.model_runner.sampler)
        # vLLM-Ascend's sampler draws request by request, and the next token's draw can overwrite its result.
        sampler.random_sample = BatchedSampler(self.model_config.seed, self.model_runner.pin_memory)
        receive_whole_buckets(self)
        self._keep_expert_loaders()
        # A device's name in a handle starts with this. By default it is the address of the route to the internet.
        npu_ipc_engine.get_ip = lambda: os.environ["VLLM_HOST_IP"]
        self._constants = [(tensor, tensor.to("cpu", copy=True)) for tensor in self._tables()]
        for name, parameter in self.model_runner.model.named_parameters():
            if name.endswith(ROUTER_BIAS):  # GLM-4.5's would be rounded to bfloat16, and choose other experts
                parameter.data = parameter.data.float()

    def _keep_expert_loaders(self) -> None:
        """Restores the experts' weight loaders, which vLLM-Ascend drops.

        Without them, a bucket with other workers' experts would fail once a layer is complete.
        """
        for layer in expert_layers(self.model_runner.model):
            for parameter in (layer.w13_weight, layer.w2_weight):
                parameter.weight_loader = layer.weight_loader

    def wake_up(self, tags: list[str] | None = None) -> None:
        torch_npu.npu.empty_cache()  # an update's buffers would stay beside the cache
        model = self.model_runner.model
        parameters = dict(model.named_parameters())
        super().wake_up(tags)
        # vLLM-Ascend has replaced the experts' weights with transposed views, which break kernels and updates.
        for name, parameter in parameters.items():
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, parameter)
        if tags is None or "weights" in tags:
            for tensor, values in self._constants:
                tensor.copy_(values)

    @staticmethod
    def _tables() -> list[Tensor]:
        """The tables of MoE dispatchers and latent attention's RoPE. Sleep frees them, and waking restores buffers."""
        dispatchers = [method.token_dispatcher for method in moe_comm_method._MoECommMethods.values()]
        values = [value for each in dispatchers for value in vars(each).values()]
        values += [rotary_embedding._cos_cache, rotary_embedding._sin_cache]
        return [value for value in values if isinstance(value, Tensor)]
