"""The Engine seam: servers with vLLM's routes, and the one client that drives them."""
