"""What every layer stands on: flows, events, mutexes, threads and per-process state."""
