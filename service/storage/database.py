"""Opens SQLite or PostgreSQL and brings its schema up to date."""

from pathlib import Path
from sqlite3 import Connection as SqliteConnection

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from halfcheck.service.audit.errors import CannotRunError, UnusableInputError
from halfcheck.service.settings import Settings

_MIGRATION_LOCK = 0x48616C66


def open_database(settings: Settings) -> sa.Engine:
    if settings.database_url is None:
        path = settings.data_dir.absolute() / "halfcheck.sqlite"
        engine = sa.create_engine(sa.URL.create("sqlite", database=str(path)), connect_args={"timeout": 30})
        sa.event.listen(engine, "connect", _configure_sqlite)
        return engine
    if not settings.database_url.startswith(("postgresql://", "postgres://", "postgresql+psycopg://")):
        raise UnusableInputError("The database URL must start with postgresql://. Leave it out for SQLite.")
    url = sa.make_url(settings.database_url).set(drivername="postgresql+psycopg")
    # The two timeouts turn a database that stops answering into an error instead of a hang.
    return sa.create_engine(
        url, pool_pre_ping=True, connect_args={"connect_timeout": 10, "tcp_user_timeout": 30_000}
    )


def _configure_sqlite(connection: SqliteConnection, _record: object) -> None:
    # With a write-ahead log, a status call never waits for a writer.
    connection.execute("PRAGMA journal_mode=WAL")
    connection.execute("PRAGMA foreign_keys=ON")


def migrate(engine: sa.Engine) -> None:
    config = Config()
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    with engine.begin() as connection:
        # Processes that start together take turns.
        if engine.dialect.name == "sqlite":
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
        config.attributes["connection"] = connection
        try:
            command.upgrade(config, "head")
        except CommandError as error:
            raise CannotRunError(
                f"A newer release of Halfcheck has migrated this database: {error}."
            ) from error
