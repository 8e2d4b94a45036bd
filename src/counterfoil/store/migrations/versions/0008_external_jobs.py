"""Jobs that a user's own Harbor runs."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("origin", sa.Text()))
    op.add_column("jobs", sa.Column("planned_trials", sa.Integer()))
    for name in ("harbor_trial", "dataset", "task_checksum", "fault"):
        op.add_column("job_trials", sa.Column(name, sa.Text()))
    op.add_column("job_trials", sa.Column("claimed_cost", sa.BigInteger()))
    op.add_column("job_trials", sa.Column("cost_unknown", sa.Boolean()))
    op.create_index("job_trials_by_harbor_trial", "job_trials", ["job_id", "harbor_trial"], unique=True)
