"""The audit's two teams. Earlier rows have none, and keep their hashes."""

from alembic import op
from sqlalchemy import Column, Text

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    for name in ("team", "caller_team"):
        op.add_column("audit_events", Column(name, Text))
