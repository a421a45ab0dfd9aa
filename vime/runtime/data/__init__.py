"""Rows in files as prompts, in the order that the job takes them."""
