"""Imports the Hydra overrides of verl and of its DAPO recipe. docs/import.md says whose defaults are assumed."""
