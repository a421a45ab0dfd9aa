"""Runs the trainers on one NVIDIA GPU, in place of an NPU: their bfloat16 numbers and their memory at real sizes."""
