"""What our worker's repairs are for. Each case runs on the stand-in NPU, with them or without."""

from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.v1.sample.logits_processor import LogitsProcessors
from vllm.v1.sample.metadata import SamplingMetadata

from tests.ascend.engines import HIDDEN, ExpertLayer, Model, load_worker, stock_sampler
from tests.ascend.npu import seeded
from vime.runtime.transports.vllm_api import sending
from vime.spec.planning.shares import Share


def after_sleep(is_repaired):
    """The experts' shape and the dispatcher's table, once sleep has lost the memory that they lie in."""
    from vllm_ascend.ops.fused_moe import moe_comm_method, token_dispatcher

    config = SimpleNamespace(experts_per_token=2, num_experts=4, num_local_experts=2)
    with (
        mock.patch.object(token_dispatcher, "get_ep_group", return_value=mock.MagicMock(rank_in_group=0)),
        mock.patch.object(dist, "get_rank"),
    ):
        method = moe_comm_method._MoECommMethods["all to all"] = moe_comm_method.AlltoAllCommImpl(config)
    worker = load_worker(is_repaired)
    table = method.token_dispatcher.expert_ids_per_ep_rank
    worker.sleep(level=2)
    table.fill_(-1)
    worker.wake_up(["weights"])
    worker.wake_up(["kv_cache"])
    return list(worker.model_runner.model.mlp.w13_weight.shape), table.tolist()


def latent_rope_after_sleep(is_repaired):
    """The cosine with which latent attention rotates position 0, for a model without YaRN such as Moonlight."""
    from vllm_ascend.ops import rotary_embedding

    with set_current_vllm_config(VllmConfig()), torch.device("npu"):
        rotary_embedding._cos_cache = rotary_embedding._sin_cache = None
        rope = rotary_embedding.AscendRotaryEmbedding(2, 2, 8, 1e4, False, torch.float32)
    worker = load_worker(is_repaired)
    worker.model_runner.model.rope = rope
    worker.sleep(level=2)
    rope.cos_sin_cache.zero_(), rotary_embedding._cos_cache.zero_()
    worker.wake_up(["weights"])
    cos, _ = rotary_embedding.get_cos_and_sin_mla(torch.zeros(1, dtype=torch.long, device="npu"))
    return rope.cos_sin_cache[0, 0].item(), cos.flatten().tolist()


def router_bias_after_update(is_repaired, value):
    """vLLM-Ascend's MoE layer gives the bias the model's dtype, unless the model has latent attention."""
    with torch.device("npu"):
        model = Model()
        gate = model.mlp.gate = torch.nn.Module()
        gate.e_score_correction_bias = torch.nn.Parameter(torch.zeros(1).bfloat16(), requires_grad=False)
        load_worker(is_repaired, model=model)
        model.load_weights([("mlp.gate.e_score_correction_bias", torch.tensor([value]))])
    return gate.e_score_correction_bias.item()


def settings(num_requests, temperature, top_p, num_log_probs):
    """Of requests that each have a seed, as vime's do."""
    given = {
        "temperature": torch.full([num_requests], temperature, device="npu"),
        "top_p": torch.full([num_requests], top_p, device="npu"),
        "all_random": True,
        "generators": seeded(range(num_requests)),
        "max_num_logprobs": num_log_probs,
        "no_penalties": True,
        "logitsprocs": LogitsProcessors(),
    }
    return SamplingMetadata(**dict.fromkeys(SamplingMetadata.__dataclass_fields__) | given)


def drawn_and_reported(is_repaired):
    """Of two tokens with odds of 1 to 3, at a temperature of 0.5. top_p keeps only the second."""
    sampler = load_worker(is_repaired).model_runner.sampler
    output = sampler(torch.tensor([[1.0, 3.0]] * 50, device="npu").log(), settings(50, 0.5, 0.7, -1))
    return set(output.sampled_token_ids.flatten().tolist()), output.logprobs_tensors.logprobs[0].exp().tolist()


class Launches(TorchDispatchMode):
    """Counts the operators that are not views."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += not operator.is_view
        return operator(*args, **kwargs or {})


def cost_of_a_token(is_repaired, num_requests):
    """The whole sampler's operators, and how often it leaves the current stream."""
    sampler, metadata = load_worker(is_repaired).model_runner.sampler, settings(num_requests, 1.0, 0.9, 0)
    logits = torch.randn(num_requests, 5000).npu()
    with (
        mock.patch.object(stock_sampler, "npu_stream_switch") as switch,
        torch.compiler.set_stance("force_eager"),
        Launches() as launches,
    ):
        sampler(logits, metadata)
    return launches.count, switch.call_count


def update_parallel_experts(is_repaired):
    """The first of two workers is sent all experts, each matrix in a bucket of its own. Returns what it then holds."""
    with torch.device("npu"):
        worker = load_worker(is_repaired, model=ExpertLayer(worker=0))
    worker.start_weight_update()
    for expert in range(ExpertLayer.NUM_EXPERTS):
        fill = SimpleNamespace(broadcast=lambda tensor, value=expert + 1, **_: tensor.view(torch.float32).fill_(value))
        worker.weight_transfer_engine.model_update_group = fill
        for kind, shape in {"gate": (3, HIDDEN), "up": (3, HIDDEN), "down": (HIDDEN, 3)}.items():
            bucket = [(f"mlp.experts.{expert}.{kind}_proj.weight", torch.zeros(shape))]
            worker.update_weights(sending.tensor_fields(bucket))
    worker.finish_weight_update()
    return [[each.unique().tolist() for each in stack.cpu()] for stack in worker.model_runner.model.parameters()]


def connect_with_placement(placement):
    """The first of two colocated workers, which is to be sent the first half of the experts."""
    with torch.device("npu"):
        worker = load_worker(True, {"backend": "npu_ipc"}, model=ExpertLayer(0, placement=placement))
    worker.init_weight_transfer_engine(**sending.connect_body([Share(0, 1, 2), Share(1, 1, 2)]))
