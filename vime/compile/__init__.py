"""Compiles a checked job into the files that launch it."""
