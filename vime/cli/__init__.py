"""The command line. Each command has a module, which parses its arguments and prints its result."""
