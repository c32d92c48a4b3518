import pytest
from temporalio import activity
from temporalio.client import WorkflowFailureError
from temporalio.testing import WorkflowEnvironment
from temporalio.worker import ActivityInboundInterceptor, Interceptor, Worker

from tests.support.programs import need


class LoseTheFirstResult(Interceptor):
    """As if the activity's worker died between the refund and its report."""

    def __init__(self):
        self.results = []

    def intercept_activity(self, following):
        results = self.results

        class Inbound(ActivityInboundInterceptor):
            async def execute_activity(self, given):
                results.append(await super().execute_activity(given))
                if activity.info().attempt == 1:
                    raise ConnectionError("lost")
                return results[-1]

        return Inbound(following)


async def test_an_activity_that_runs_twice_refunds_once(example, gateway, shop):
    manual, mishap = example("temporalio"), LoseTheFirstResult()
    before = len(shop.requests_to("/refunds"))
    async with (
        await WorkflowEnvironment.start_local(dev_server_existing_path=need("temporal")) as temporal,
        gateway.async_client("support-bot") as reach,
        Worker(
            temporal.client,
            task_queue="refunds",
            workflows=[manual.Refund],
            activities=[manual.Tools(reach).call_tool],
            interceptors=[mishap],
        ),
    ):

        def refund(order_id):
            options = {"args": [order_id, 1.0], "id": order_id, "task_queue": "refunds"}
            return temporal.client.execute_workflow(manual.Refund.run, **options)

        paid = await refund("SO-2025-0003")
        assert await refund("SO-2025-0003") == paid  # a new run of the whole workflow
        with pytest.raises(WorkflowFailureError) as failure:
            await refund("SO-2025-9999")

    assert mishap.results == [paid] * 4
    assert len(shop.requests_to("/refunds")) == before + 1
    assert failure.value.cause.cause.type == "ToolError"
