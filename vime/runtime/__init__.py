"""A compiled job as a training run."""
