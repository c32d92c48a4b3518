"""How a statement fails, arranged by who has to act."""

from reach_workers.calls import ErrorType, Executed, failure
from reach_workers.sandbox.connector import Failed


class Refused(Failed):
    """The guard did not let the query through: the model rewrites it."""

    def __init__(self, message: str) -> None:
        super().__init__(failure("ValidationError", message, "no"))


class Rejected(Failed):
    """The statement failed on a healthy server, and the circuit breaker takes no notice."""

    def __init__(self, message: str, kind: ErrorType = "ToolError", *, transient: bool = False) -> None:
        super().__init__(failure(kind, message, "no", transient=transient))


class BadValue(Rejected):
    """The server's message may quote stored data."""


class UnknownColumn(Rejected):
    pass


class Stopped(Rejected):
    def __init__(self, seconds: float) -> None:
        advice = "Make it cheaper: filter on keys, and join or sort fewer rows."
        super().__init__(f"The database stopped the statement after {seconds:g} s. {advice}", "Timeout")


class Unreachable(Failed):
    """There is no connection, or it was lost. This counts towards the circuit breaker."""

    def __init__(self, message: str, executed: Executed = "no") -> None:
        super().__init__(failure("UpstreamError", message, executed, transient=True))
        self.outcome.upstream_ok = False


def too_large() -> Rejected:
    return Rejected("A row is too large to return. Select less of it, for example with substr().", "TooLarge")
