"""A tool in Python, for when a call needs more than one request."""

from typing import Annotated

from pydantic import Field

from reach_workers import Context, ToolError, tool


@tool(
    name="orders.refund",
    level="L2",
    scope="order.refund",
    group="orders",
    keywords=["money back", "退款"],
    upstream="shop",
    concurrency=1,
    targets=["order_id"],  # after reading a ticket, an order that only the ticket names needs approval
    trusted=True,
)
async def refund(
    ctx: Context,
    order_id: Annotated[str, Field(pattern=r"^SO-\d{4}-\d{4}$", examples=["SO-2025-0003"])],
    amount: Annotated[float, Field(gt=0)],
) -> dict:
    """Refund a paid order, in full or in part, to its original payment method.

    Args:
        order_id: The order to refund.
        amount: How much to pay back, in the order's currency.
    """
    found = await ctx.http.get(f"/orders/{order_id}")
    if found.status_code == 404:
        raise ToolError(f"There is no order {order_id}.")
    order = found.raise_for_status().json()
    left = round(order["total"] - order["refunded"], 2)
    if amount > left:
        raise ToolError(f"Only {left:.2f} of order {order_id} is left to refund.")

    paid = await ctx.http.post(
        "/refunds",
        json={"order_id": order_id, "amount": amount},
        headers={"Idempotency-Key": ctx.idempotency_key},
    )
    return paid.raise_for_status().json()
