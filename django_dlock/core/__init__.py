"""What a lock does, written once for every backend and for sync and async callers."""
