"""Locked transactions under a seeded schedule of faults: `python -m tests.faults --help`."""
