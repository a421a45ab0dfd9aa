"""Every kind of reward, behind one interface: base.py has it, and build.py makes the scorers that a spec names."""
