"""A compiled job as a training run."""

# What a job imports of vime[runtime], whichever backends it has.
RUNTIME_MODULES = ("ray", "torch", "transformers", "aiohttp", "numpy", "safetensors")
