"""Alembic's scripts. Every process applies them when it starts."""
