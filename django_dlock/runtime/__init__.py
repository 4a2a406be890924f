"""What every layer stands on: flows and their drivers, events, threads and per-process state."""
