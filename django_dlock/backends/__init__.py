"""Storage: a few short atomic operations on the record of a name, and a way to wait."""
