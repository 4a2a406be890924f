"""What every layer stands on: flows and their drivers, waiting, and per-process state."""
