"""The copy of what is used of each budget."""

from alembic import op
from sqlalchemy import BigInteger, Column, LargeBinary, Text

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.create_table(
        "budget_amounts",
        Column("ends_at", BigInteger, primary_key=True, autoincrement=False),
        Column("sum_id", Text, primary_key=True),
        Column("user_id", LargeBinary, primary_key=True),
        Column("amount", Text, nullable=False),
        Column("changed_at", BigInteger, nullable=False),
    )
