"""The keeper: it turns the ledger's events into the audit, metrics and spans, and runs schedules."""
