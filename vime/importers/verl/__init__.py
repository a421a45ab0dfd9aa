"""Imports the Hydra overrides of verl and of its DAPO recipe. The defaults are those of verl 0.9.1."""
