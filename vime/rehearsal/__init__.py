"""Rehearses a job: shrinks it, finds stand-ins, launches it, and checks its weight sync and resume."""
