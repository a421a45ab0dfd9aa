"""GRPO: advantages and loss weights on the driver, and the one loss that both trainers share."""
