"""Runs a miniature job on this node's own devices, and compares its results with the CPU's."""
