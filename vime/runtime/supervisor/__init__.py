"""A job's life cycle on one node: start Ray, wait for the other nodes, run the driver, watch, stop.

This package uses only the standard library and relative imports, so a copy of it runs where vime is not installed.
"""
