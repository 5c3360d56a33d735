"""Sign-ins that were ended before their cookie expired. Every server refuses them."""

import hashlib
from contextlib import suppress
from datetime import datetime

import sqlalchemy as sa
from sqlalchemy.exc import IntegrityError

from halfcheck.service.storage.tables import ended_sessions, now


class SessionStore:
    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine

    def end(self, cookie: str, expires_at: datetime) -> None:
        with suppress(IntegrityError), self._engine.begin() as connection:  # It may have ended already.
            connection.execute(ended_sessions.delete().where(ended_sessions.c.expires_at < now()))
            connection.execute(ended_sessions.insert().values(digest=_digest(cookie), expires_at=expires_at))

    def has_ended(self, cookie: str) -> bool:
        with self._engine.connect() as connection:
            return bool(
                connection.scalar(sa.select(sa.exists().where(ended_sessions.c.digest == _digest(cookie))))
            )


def _digest(cookie: str) -> str:
    return hashlib.sha256(cookie.encode()).hexdigest()
