"""Each fused kernel that a job calls, and its sampler, with random inputs of the shapes that one rank sees."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from types import ModuleType

import torch
import torch_npu
from torch import Tensor

from vime.runtime.devices.ascend import kernels, plain
from vime.runtime.devices.ascend.attention import packed_attention
from vime.runtime.devices.ascend.vllm.sampling import BatchedSampler
from vime.runtime.devices.fused_kernel import FusedKernel
from vime.spec.models import Job
from vime.spec.models.architecture import Architecture

_MAX_ATTENTION_TOKENS = 2048  # the plain form holds every score
_SAMPLED_ROWS = 256  # vLLM's default batch


def fused_kernels(job: Job, shape: Architecture, num_tokens: int, device: torch.device) -> Iterator[FusedKernel]:
    batch, filler = _Checks(job, shape, num_tokens, device), _Checks(job, shape, 1, device)
    kinds = [_Checks.attention, _Checks.rms_norm, _Checks.swiglu, _Checks.rope]
    for kind in kinds + ([_Checks.permutation, _Checks.grouped_experts] if shape.count_sparse_layers() else []):
        first, *others = [*kind(batch), *kind(filler)]
        yield replace(first, other_shapes=others)
    yield batch.sampler()


class _Checks:
    def __init__(self, job: Job, shape: Architecture, num_tokens: int, device: torch.device) -> None:
        self.shape, self.num_tokens, self.device = shape, num_tokens, device
        self.dtype, self.parallel = getattr(torch, job.model.dtype), job.train.parallel
        self.is_megatron = job.train.backend == "megatron"
        self.num_heads = max(shape.num_attention_heads // self.parallel.tensor, 1)
        self.num_key_heads = max(shape.num_key_value_heads // self.parallel.tensor, 1)
        self.top_k = shape.num_experts_per_tok or 1

    def random(self, *shape: int, scale: float = 1.0) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device) * scale

    def pair(self, name: str, inputs: list[Tensor], call: Callable[..., Tensor]) -> FusedKernel:
        """Pairs the fused and unfused forms. `call` takes `kernels` or `plain`, and then the inputs."""
        return FusedKernel(name, inputs, partial(call, kernels), partial(call, plain), torch_npu.npu.synchronize)

    def attention(self) -> Iterator[FusedKernel]:
        """A prompt, and two responses that each see it as a prefix."""
        part = max(min(self.num_tokens, _MAX_ATTENTION_TOKENS) // 4, 1)
        queries, keys, size = [part, 2 * part, part], [part, 3 * part, 2 * part], self.shape.key_size
        inputs = [self.random(sum(queries), self.num_heads, size)]
        inputs += [self.random(sum(keys), self.num_key_heads, width) for width in (size, self.shape.value_size)]
        fused, unfused = (
            partial(form, query_lengths=queries, key_lengths=keys, scale=size**-0.5)
            for form in (packed_attention, plain.attention)
        )
        yield FusedKernel("attention", inputs, fused, unfused, torch_npu.npu.synchronize, is_optional=False)

    def rms_norm(self) -> Iterator[FusedKernel]:
        """RMSNorm of the hidden state, and of each head, as in Qwen3."""
        for sizes in ([self.shape.hidden_size], [self.num_heads, self.shape.head_dim]):
            inputs = [self.random(self.num_tokens, 1, *sizes), self.random(sizes[-1])]
            yield self.pair("RMSNorm", inputs, lambda form, hidden, weight: form.rms_norm(hidden, weight, 1e-6))

    def swiglu(self) -> Iterator[FusedKernel]:
        if self.shape.count_sparse_layers():
            rows, width = self.num_tokens * self.top_k, self.shape.expert_size // self.parallel.expert_tensor
        else:
            rows, width = self.num_tokens, self.shape.intermediate_size // self.parallel.tensor
        yield self.pair("SwiGLU", [self.random(rows, 2 * width)], lambda form, hidden: form.swiglu(hidden))

    def rope(self) -> Iterator[FusedKernel]:
        rows, size = (self.num_tokens, 1) if self.is_megatron else (1, self.num_tokens), self.shape.head_dim
        angles = self.random(*rows, 1, self.shape.rope_size // 2, scale=3).repeat(1, 1, 1, 2)
        cos, sin = angles.cos(), angles.sin()
        for num_heads in (self.num_heads, self.num_key_heads):
            yield self.pair("RoPE", [self.random(*rows, num_heads, size)], lambda form, x: form.rope(x, cos, sin))

    def permutation(self) -> Iterator[FusedKernel]:
        chosen = self.random(self.num_tokens, self.shape.num_experts).topk(self.top_k).indices
        # Each expert's copies are scaled differently, so that a copy among the wrong expert's shows.
        scales = (1 + chosen.flatten().float().sort().values[:, None] % 4).to(self.dtype)

        def round_trip(form: ModuleType, tokens: Tensor, weights: Tensor) -> Tensor:
            copies, places = form.permute(tokens, chosen)
            output: Tensor = form.unpermute(copies * scales, places, weights)
            return output

        inputs = [self.random(self.num_tokens, self.shape.hidden_size), self.random(*chosen.shape)]
        yield self.pair("MoE permutation", inputs, round_trip)

    def grouped_experts(self) -> Iterator[FusedKernel]:
        hidden, inner = self.shape.hidden_size, self.shape.expert_size // self.parallel.expert_tensor
        yield self.grouped_linear(hidden, 2 * inner)
        yield self.grouped_linear(inner, hidden)

    def grouped_linear(self, num_inputs: int, num_outputs: int) -> FusedKernel:
        """One grouped matmul. The first expert gets no token, so the kernel must write zeros as its gradient."""
        num_experts = max(self.shape.num_experts // self.parallel.expert, 1)
        chosen = torch.randint(min(1, num_experts - 1), num_experts, (self.num_tokens * self.top_k,))
        counts = torch.bincount(chosen, minlength=num_experts)
        sizes, on_device = counts.tolist(), counts.to(self.device)
        stack = self.random(num_experts, num_outputs, num_inputs, scale=num_inputs**-0.5)
        weights = list(stack) if self.is_megatron else [stack]

        def fused(tokens: Tensor, *weights: Tensor) -> Tensor:
            return kernels.grouped_linear(tokens, weights if self.is_megatron else weights[0], on_device)

        def unfused(tokens: Tensor, *weights: Tensor) -> Tensor:
            return plain.grouped_linear(tokens, weights if self.is_megatron else weights[0], sizes)

        inputs = [self.random(len(chosen), num_inputs), *weights]
        return FusedKernel("grouped experts", inputs, fused, unfused, torch_npu.npu.synchronize)

    def sampler(self) -> FusedKernel:
        """With one seed, the device must draw the same tokens as the host. Their weights' gradient marks them."""

        def drawn_weights(device: torch.device, weights: Tensor) -> Tensor:
            draw, rows = BatchedSampler(seed=0, pin_memory=device.type != "cpu"), weights.detach().to(device)
            tokens = torch.stack([draw(rows, {}) for _ in range(4)], dim=1)  # without a wait between the draws
            return weights.gather(1, tokens.to(weights.device))

        # Small whole numbers, whose sums are exact in any order.
        weights = torch.randint(4, (_SAMPLED_ROWS, self.shape.vocab_size)).float().to(self.device)
        forms = partial(drawn_weights, self.device), partial(drawn_weights, torch.device("cpu"))
        return FusedKernel("sampler", [weights], *forms, torch_npu.npu.synchronize, is_optional=False, is_timed=False)
