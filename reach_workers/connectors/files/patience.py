"""When a thread that works on files should stop, since nothing can stop it from outside."""

from time import monotonic


class Patience:
    def __init__(self, seconds: float) -> None:
        self._until = monotonic() + seconds

    def over(self) -> bool:
        return monotonic() >= self._until

    def end(self) -> None:
        self._until = 0
