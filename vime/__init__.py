"""GRPO jobs for Ascend NPUs, from a short YAML spec to a trained model."""

__version__ = "0.2.0"
