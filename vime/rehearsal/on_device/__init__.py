"""A miniature job on this node's own devices, held against the CPU."""
