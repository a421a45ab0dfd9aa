"""The embedded engine: a transformers model behind vLLM's routes."""
