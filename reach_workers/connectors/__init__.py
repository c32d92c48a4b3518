"""The built-in kinds of tool, each with its configuration and its runtime."""
