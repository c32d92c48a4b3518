"""For a worker that starts together with its Redis, and so cannot have seen what that has lost."""

from reach_workers.errors import ConfigError, Unavailable
from reach_workers.settings import Settings


def budgets_were_used(settings: Settings) -> bool:
    """Whether a keeper has amounts to restore, before which no call may start."""
    from reach_workers.store import AuditStore  # slow to load, and few workers get here

    try:
        with AuditStore.open(settings) as store:
            return store.recovery.budgets.has_any()
    except ConfigError:  # a team's worker has no database
        return False
    except Unavailable:  # the keeper will tell, once it has reached the database
        return True
