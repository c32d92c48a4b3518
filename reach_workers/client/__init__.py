"""`Reach` and `AsyncReach`."""

from reach_workers.client.reach import AsyncReach, Reach
from reach_workers.client.transport import PendingApproval, ToolInfo

__all__ = ["AsyncReach", "PendingApproval", "Reach", "ToolInfo"]
