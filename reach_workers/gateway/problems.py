"""From an exception to an HTTP status and an envelope."""

from reach_workers.calls import CallError, ErrorType, Result
from reach_workers.client.transport import MAY_STILL_RUN, Undelivered
from reach_workers.errors import Denied, ReachError, Unavailable
from reach_workers.gateway.auth import Unauthenticated
from reach_workers.logs import warn

# The real cause names hosts and files, which are for the gateway's log and not for its callers.
_AWAY = "The gateway cannot reach the fleet, its database or the token issuer at the moment."


class Problem(ReachError):
    """The request cannot be served as it is. One about an existing call says nothing of its fate."""

    def __init__(self, status: int, kind: ErrorType, message: str, call_id: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.error = CallError(kind, message, retryable=status == 503)
        self.call_id = call_id


def answer_to(error: ReachError) -> tuple[int, Result]:
    if isinstance(error, Undelivered):
        advice = "" if error.result.executed == "no" else MAY_STILL_RUN
        error.result.error = CallError("Unavailable", _AWAY + advice, retryable=not advice)
        return 503, error.result
    problem = _as_problem(error)
    result = Result(call_id=problem.call_id, status="error", error=problem.error)
    if problem.call_id:
        result.executed = "unknown"
    return problem.status, result


def told(error: ReachError) -> str:
    """What a caller may hear of it."""
    return _as_problem(error).error.message


def _as_problem(error: ReachError) -> Problem:
    if isinstance(error, Problem):
        return error
    if isinstance(error, Unauthenticated):
        return Problem(401, "Unauthorized", str(error))
    if isinstance(error, Denied):
        return Problem(403, "Forbidden", str(error))
    if not isinstance(error, Unavailable):  # an outage is logged where it is noticed
        warn("request_failed", f"{type(error).__name__}: {error}")
    return Problem(503, "Unavailable", _AWAY)
