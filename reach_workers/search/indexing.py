"""Building a catalog's router in the background."""

import asyncio
import math
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress

from reach_workers.catalog.definitions import Tool
from reach_workers.search.embeddings import load_embedder
from reach_workers.search.router import Router, report_lexical
from reach_workers.settings import Settings

# Under the 25 s for which the gateway holds a request.
VECTOR_WAIT_SECONDS = 15
_RETRY_SECONDS = 60


class Indexing:
    """Starts at once. Any thread's event loop may ask for the router."""

    def __init__(self, tools: Sequence[Tool], settings: Settings | None = None) -> None:
        self._settings = settings
        self._patient_until = time.monotonic() + VECTOR_WAIT_SECONDS
        self._retry_at = math.inf
        self._by_words: Future[Router] = Future()
        self._by_meaning: Future[None] = Future()
        for future in (self._by_words, self._by_meaning):
            future.set_running_or_notify_cancel()  # so that one caller's timeout cannot cancel it for all
        # A daemon, so that a command need not wait for a download before it exits.
        threading.Thread(target=self._build, args=[tools], daemon=True).start()

    async def router(self) -> Router:
        """Where the vectors take too long, it ranks by words until they are ready."""
        if not self._by_meaning.done() and (patience := self._patient_until - time.monotonic()) > 0:
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.wrap_future(self._by_meaning), patience)
        router = (
            self._by_words.result() if self._by_words.done() else await asyncio.wrap_future(self._by_words)
        )
        if time.monotonic() > self._retry_at:
            self._retry_at = math.inf
            threading.Thread(target=self._add_meaning, args=[router], daemon=True).start()
        return router

    def _build(self, tools: Sequence[Tool]) -> None:
        try:
            router = Router(tools)
        except Exception as error:
            self._by_words.set_exception(error)
        else:
            self._by_words.set_result(router)
            self._add_meaning(router)
        self._by_meaning.set_result(None)

    def _add_meaning(self, router: Router) -> None:
        try:
            if embedder := load_embedder(self._settings or Settings.load(as_guest=True)):
                router.add_meaning(embedder)
        except Exception as error:  # whatever is wrong with a model, searching must go on
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            report_lexical(error)
