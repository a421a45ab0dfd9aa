"""Other people's launch scripts as specs. Nothing in a script is ever run."""
