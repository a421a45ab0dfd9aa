"""The Megatron trainer. Call `Device.prepare_megatron` before importing its modules."""
