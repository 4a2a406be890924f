"""What busy means to each kind of caller, and when its work really ends."""
