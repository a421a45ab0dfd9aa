"""The fsdp trainer: transformers models, sharded by FSDP2."""
