"""The size of each response that a provider stores."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("stored_objects", sa.Column("input_tokens", sa.BigInteger()))
    op.add_column("stored_objects", sa.Column("output_tokens", sa.BigInteger()))
