"""The Transport seam: how new weights reach the engines, through vLLM's weight-transfer routes."""
