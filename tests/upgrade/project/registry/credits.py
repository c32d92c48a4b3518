from scheme import FACTOR

from reach_workers import Context, tool


@tool(name="credits.grant", level="L2", upstream="shop")
async def grant(ctx: Context, tag: str, points: int = 10) -> dict:
    """Give a customer credit."""
    await ctx.http.post("/credits", json={"tag": tag})
    return {"points": points, "for": ctx.user_id}


@tool(name="credits.double", level="L1")
def double(points: int) -> int:
    """Double a number of points."""
    return points * FACTOR
