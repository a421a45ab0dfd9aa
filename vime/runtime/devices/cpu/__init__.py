"""CPU processes standing in for devices."""
