"""All Redis, Lua and Celery's wire format."""

from reach_workers.ledger.operations import AwaitingCall, Ledger

__all__ = ["AwaitingCall", "Ledger"]
