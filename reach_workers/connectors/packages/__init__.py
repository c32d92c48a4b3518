"""The npm and Python packages that `npx` and `uvx` commands name."""
