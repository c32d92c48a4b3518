"""Redis, workers and a keeper as child processes on this machine."""
