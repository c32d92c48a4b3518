"""The copy of what is put back into an emptied Redis."""

from alembic import op
from sqlalchemy import Column, Text

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.create_table("redis_backup", Column("content", Text, nullable=False))
