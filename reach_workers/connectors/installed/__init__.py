"""Runs the connectors that other packages install."""
