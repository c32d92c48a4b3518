"""Waiting for replicas on a connection that breaks."""

import asyncio
import gc

from reach_workers.errors import Unavailable
from reach_workers.ledger.replicas import Replicas

BEHIND = b"role:master\nmaster_repl_offset:9\nslave0:state=online,offset=1,lag=0"


def test_a_connection_that_ends_between_two_commands_leaves_no_failure_unread(caplog):
    async def wait():
        sent = []

        def send(command):
            if command[0] == "WAIT":
                sent.pop().set_exception(Unavailable("The connection was lost."))
                raise Unavailable("The connection was lost.")
            sent.append(reply := asyncio.get_running_loop().create_future())
            if command[0] != "PUBLISH":
                reply.set_result(BEHIND)
            return reply

        try:
            await Replicas(send, lambda: asyncio.sleep(0)).caught_up()
        except Unavailable as error:
            return str(error)

    gc.collect()
    caplog.clear()
    assert asyncio.run(wait()) == "The connection was lost."
    gc.collect()
    assert "never retrieved" not in caplog.text
