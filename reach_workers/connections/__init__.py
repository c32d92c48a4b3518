"""Each user's own account at an upstream: connecting it (`accounts`), and using it in calls (`tokens`)."""
