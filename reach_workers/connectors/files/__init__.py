"""A folder as tools."""
