"""An audit's name, labels, confidence and early diagnosis; sign-ins that were ended."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    for name in ("name", "confidence", "fixed_confidence"):
        op.add_column("audits", sa.Column(name, sa.Text))
    op.add_column("audits", sa.Column("self_compared", sa.Boolean, nullable=False, server_default=sa.false()))
    op.add_column("audits", sa.Column("diagnosis", sa.JSON))
    op.create_table(
        "audit_labels",
        sa.Column("audit_id", sa.Text, sa.ForeignKey("audits.id", ondelete="CASCADE"), primary_key=True),
        sa.Column("label", sa.Text, primary_key=True, index=True),
    )
    op.create_table(
        "ended_sessions",
        sa.Column("digest", sa.Text, primary_key=True),
        sa.Column("expires_at", sa.DateTime, nullable=False),
    )
