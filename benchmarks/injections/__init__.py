"""AgentDojo, replayed through a real fleet: `python -m benchmarks.injections`."""
