import pytest

from counterfoil.store.database import open_database


@pytest.fixture
def database(database_url, tmp_path):
    opened = open_database(tmp_path, database_url, create=True)
    yield opened
    opened.close()
