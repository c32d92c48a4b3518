"""Keeps a run's requests to its model within the cost budgets of the fleet."""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from reach_workers.agent.context import Prompt
from reach_workers.agent.host import Host
from reach_workers.agent.models import ModelFailed, cache_write_price
from reach_workers.calls import CallError
from reach_workers.catalog.budgets import Reservation
from reach_workers.catalog.definitions import AgentConfig

_SHORTEST_REPLY = 16  # in tokens; OpenAI refuses a lower limit


class NoRoom(Exception):
    """Without an error, the run pauses until a person lets it go on."""

    def __init__(self, error: CallError | None) -> None:
        self.error = error


class ModelBudget:
    def __init__(self, config: AgentConfig, host: Host, user: str | None) -> None:
        self._host = host
        self._user = user
        self._reply_tokens = config.max_output_tokens
        prices = config.input_price, config.cache_read_price or 0, cache_write_price(config)
        self._input_price, self._output_price = max(prices) / 1e6, config.output_price / 1e6

    @asynccontextmanager
    async def reserved(self, prompt: Prompt, may_shorten: bool) -> AsyncIterator[tuple[str, Prompt]]:
        """Around one request. Gives the reservation's id, and the prompt with any limit on its reply.

        The reservation stands until the request's note says what it did cost, so also if the run dies.
        """
        if not (self._input_price or self._output_price):
            yield "", prompt
            return
        reading = prompt.most_tokens * self._input_price
        shortest = min(_SHORTEST_REPLY, self._reply_tokens) if may_shorten else self._reply_tokens
        least, most = (reading + tokens * self._output_price for tokens in (shortest, self._reply_tokens))
        wanted = Reservation(secrets.token_hex(12), least, most, self._user)
        allowance = await self._host.reserve(wanted)
        if allowance.error or allowance.paused:
            raise NoRoom(allowance.error)
        if self._output_price and round(most - allowance.granted, 11) > 0:
            tokens = max(shortest, int((allowance.granted - reading) / self._output_price))
            prompt = prompt._replace(max_output_tokens=tokens)
        try:
            yield wanted.id, prompt
        except ModelFailed as failure:
            if not failure.may_be_billed:
                await self._host.reserve(Reservation(wanted.id, 0, 0, self._user))
            raise
