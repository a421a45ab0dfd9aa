"""Every kind of reward. base.py has their interface, and build.py makes the scorers that a spec names."""
