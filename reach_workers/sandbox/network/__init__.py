"""Keeping a sandbox to the hosts and ports that it declares."""
