"""Derives a job's layout, memory estimate, paths and environment."""
