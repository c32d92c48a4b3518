"""People's connections to upstreams, and how each such upstream is signed in to."""

from alembic import op
from sqlalchemy import BigInteger, Column, LargeBinary, Text

revision = "0005"
down_revision = "0004"

NAME = Text().with_variant(Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "connections",
        *(Column(name, NAME, primary_key=True) for name in ("upstream", "user_id")),
        Column("version", BigInteger, nullable=False),
        Column("sealed", LargeBinary),
        Column("refreshing_until", BigInteger),
    )
    op.create_index("connections_version", "connections", ["version"])
    op.create_table(
        "account_providers",
        Column("id", NAME, primary_key=True),
        Column("sealed", LargeBinary, nullable=False),
    )
