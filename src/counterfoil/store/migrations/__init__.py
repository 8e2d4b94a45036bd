"""Brings a database to the current schema. A migration that adds rows must add them to new_database.py too."""

from pathlib import Path

from sqlalchemy import Connection, inspect, text

from counterfoil.core.errors import ConfigError

HEAD = "0024"
_POSTGRES_LOCK = 0x636F756E74  # any number that is ours alone


def is_current(connection: Connection) -> bool:
    return _revision(connection) == HEAD


def check_readable(connection: Connection) -> str:
    """Return a database's schema revision. Raise `ConfigError` unless it is the current one or an earlier one."""
    if (revision := _revision(connection)) is None:
        raise ConfigError("What was given is empty, or is not a Counterfoil database.")
    if not is_known(revision):
        raise ConfigError(
            f"The database has schema {revision}, and this version reads {HEAD}. Use the version that serves it."
        )
    return revision


def is_known(revision: str) -> bool:
    return revision in (f"{number:04}" for number in range(1, int(HEAD) + 1))


def lock(connection: Connection) -> None:
    """Stop others from creating or changing tables until the commit. On SQLite, a write transaction does that."""
    if connection.dialect.name == "postgresql":
        connection.execute(text("SELECT pg_advisory_xact_lock(:lock)"), {"lock": _POSTGRES_LOCK})


def make_current(connection: Connection) -> None:
    """Create or migrate the tables, inside a write transaction."""
    if connection.dialect.name == "sqlite" and not inspect(connection).get_table_names():
        from counterfoil.store.migrations.new_database import create

        create(connection, HEAD)
    elif not is_current(connection):  # another process may have been quicker
        upgrade(connection)


def upgrade(connection: Connection, to: str = HEAD) -> None:
    """Migrate, inside a write transaction. If several processes start together, one migrates and the others wait."""
    # Importing Alembic takes a tenth of a second, which most starts can spare.
    from alembic import command
    from alembic.config import Config

    lock(connection)
    if (revision := _revision(connection)) and not is_known(revision):
        raise ConfigError(
            f"The database has schema {revision}, and this version knows up to {HEAD}. Upgrade Counterfoil."
        )
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    command.upgrade(config, to)


def _revision(connection: Connection) -> str | None:
    if not inspect(connection).has_table("alembic_version"):
        return None
    revision: str | None = connection.scalar(text("SELECT version_num FROM alembic_version"))
    return revision
