"""What calls printed, and the version of each call's tool. Earlier rows have none, and keep their hashes."""

from alembic import op
from sqlalchemy import BigInteger, Column, Integer, Text

revision = "0007"
down_revision = "0006"

ROW_NUMBER = BigInteger().with_variant(Integer, "sqlite")


def upgrade() -> None:
    op.add_column("audit_events", Column("tool_version", Text))
    op.create_table(
        "call_logs",
        Column("seq", ROW_NUMBER, primary_key=True, autoincrement=False),
        Column("at", BigInteger, nullable=False),
        Column("text", Text, nullable=False),
    )
    op.create_index("call_logs_at", "call_logs", ["at"])
