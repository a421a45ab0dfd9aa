"""A checked job as the files that launch it."""
