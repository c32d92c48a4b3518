"""All SQL storage: the audit, API keys, connections, long-term memory, and webhooks that wait to be sent."""

from reach_workers.store.audit import AuditStore, Filters
from reach_workers.store.keys import Keys

__all__ = ["AuditStore", "Filters", "Keys"]
