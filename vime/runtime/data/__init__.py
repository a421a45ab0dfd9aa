"""Reads data files, formats their rows as prompts, and decides their order."""
