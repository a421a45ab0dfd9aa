import pytest

from tests.support.models import MOONLIGHT, make_model
from tests.support.ranks import FORKS

FORKS.set_forkserver_preload(["tests.support.preload", "tests.runtime.megatron.preload"])

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
KINDS = {
    "dense": {},
    "tied": {"tie_word_embeddings": True, "num_hidden_layers": 4},
    "moe": {"model_type": "qwen3_moe"},
    "moe without normalised weights": {"model_type": "qwen3_moe", "norm_topk_prob": False},
    "qwen2": {"model_type": "qwen2", "rms_norm_eps": 1e-3},
    "llama 3": {
        "model_type": "llama",
        "tie_word_embeddings": True,
        "max_position_embeddings": 16384,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 32.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
    "yarn": {"rope_scaling": YARN},
    "deepseek": {"model_type": "deepseek_v3", "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    "moonlight": MOONLIGHT,
    "glm": {"model_type": "glm4_moe"},
    "glm with yarn": {"model_type": "glm4_moe", "rope_scaling": YARN, "use_qk_norm": False},
    "qwen3.5": {"model_type": "qwen3_5_moe"},
    "odd vocabulary": {"vocab_size": 67, "tie_word_embeddings": True},
}


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return {kind: make_model(tmp_path_factory.mktemp("model"), **shape) for kind, shape in KINDS.items()}
