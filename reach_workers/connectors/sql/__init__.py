"""A database as tools."""
