"""A cluster job in miniature: shrink it, find stand-ins, launch it, and prove that it learnt."""
