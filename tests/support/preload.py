"""What the fork server imports, so that no rank has to."""

import gc

import transformers.models.deepseek_v3.modeling_deepseek_v3
import transformers.models.llama.modeling_llama
import transformers.models.qwen2.modeling_qwen2
import transformers.models.qwen3.modeling_qwen3
import transformers.models.qwen3_5_moe.modeling_qwen3_5_moe
import transformers.models.qwen3_moe.modeling_qwen3_moe  # noqa: F401

import vime.runtime.devices.cpu.device
import vime.runtime.trainers.fsdp.trainer  # noqa: F401

gc.freeze()  # or a rank spends most of its time scanning these modules for garbage, and copying their pages
