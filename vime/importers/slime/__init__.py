"""Imports the flags of train.py, in slime and in upstream vime."""
