"""The reference implementation for LoRA."""

import copy

from peft import LoraConfig, get_peft_model

from tests.support.parity import PlainTrainer
from vime.rehearsal.on_device import plain_update
from vime.runtime.trainers.lora import initial_a

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"]
LINEAR_ATTENTION = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]
EVERY_LAYER = [*ATTENTION, *LINEAR_ATTENTION, "gate_proj", "up_proj", "down_proj"]


class PeftTrainer(PlainTrainer):
    """peft's own layers, which keep each adapter as a separate branch, from vime's initial values."""

    def __init__(self, job):
        super().__init__(job)
        lora, prefix = job.train.lora, "model.language_model" if "qwen3_5" in self.model.config.model_type else "model"
        settings = LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=list(lora.targets or EVERY_LAYER))
        model = get_peft_model(self.model, settings)
        for name, parameter in model.named_parameters():
            if ".lora_A." in name:
                name = name.replace("base_model.model.model", prefix).replace(".default", "")
                parameter.data.copy_(initial_a(name, parameter.shape, job.seed))
        plain_update.PlainTrainer.__init__(self, job, model, self.reference)

    def weights(self):
        merged = copy.copy(self)
        merged.model = copy.deepcopy(self.model).merge_and_unload()
        return PlainTrainer.weights(merged)
