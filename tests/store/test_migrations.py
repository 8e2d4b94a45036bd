import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from counterfoil.core.errors import ConfigError
from counterfoil.store.schema import metadata


def test_the_migrations_build_the_schema(database):
    with database.read() as connection:
        but_the_index = {"include_name": lambda name, *_: not (name or "").startswith("blob_words")}
        assert compare_metadata(MigrationContext.configure(connection, opts=but_the_index), metadata) == []


def test_a_database_of_a_newer_version_is_refused(database):
    with database.write() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(ConfigError, match="Upgrade Counterfoil"):
        database.migrate()
