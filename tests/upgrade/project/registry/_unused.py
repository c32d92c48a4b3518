"""Nothing imports this, yet the release counted it in every Python tool's digest."""
