"""Outgoing HTTP, for the connectors and for `ctx.http`."""

# Less than servers wait (gunicorn: 2 s), since the fate of a write on a closing connection is unknown.
KEEP_ALIVE_SECONDS = 1.5
