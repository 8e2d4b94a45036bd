import gc
from contextlib import ExitStack

import pytest
from hypothesis import settings

from counterfoil.store.database import open_database
from tests.support import sqlite
from tests.support.clock import Clock
from tests.support.docker import Engine
from tests.support.gateway import Gateway, config_for
from tests.support.postgres import Postgres
from tests.support.provider import Provider
from tests.support.sizes import size

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=size(40, full=100))
settings.load_profile("seeded")

DATABASES = ("sqlite", "postgresql")

# These go first, so that no worker begins one when the others are nearly done.
LONGEST = (
    "tests/harbor_plugin/",
    "tests/clients/",
    "tests/runs/",
    "tests/console/",
    "tests/store/test_disk.py",
    "tests/bench/",
    "tests/nodes/",
    "tests/backup/",
    "tests/packaging/",
    "tests/access/",
    "tests/budgets/",
    "tests/api/test_rules.py",
    "tests/ledger/",
    "tests/routing/",
    "tests/smart_routing/",
    "tests/store/test_lost_records.py",
    "tests/store/test_totals.py",
)

gc.set_threshold(50_000)  # the official SDKs fill the heap with objects that would be scanned again and again


def _needs_full_size(item):
    is_second_database = item.get_closest_marker("postgresql_at_full_size") and "[postgresql" in item.name
    return is_second_database or item.get_closest_marker("full_size")


def pytest_collection_modifyitems(items):
    items[:] = size([item for item in items if not _needs_full_size(item)], full=items)
    items.sort(key=lambda item: [not item.nodeid.startswith(path) for path in LONGEST])


def pytest_collection_finish():
    gc.freeze()  # the modules stay for good, and pytest would scan them several times as it ends


@pytest.fixture(scope="session")
def provider_server():
    with Provider() as server:
        yield server


@pytest.fixture
def provider(provider_server):
    provider_server.reset()
    return provider_server


def _checking_responses(gateway):
    from tests.support.openapi import check_in_passing  # it loads the whole API, which most tests do not need

    gateway.http.event_hooks["response"].append(check_in_passing)
    return gateway


# No gateway is kept for the session: half a minute of idling costs as much as a start.
@pytest.fixture(scope="module")
def gateway(provider_server, tmp_path_factory):
    """Shared by a module's tests that need no settings of their own. It keeps bodies."""
    with Gateway(tmp_path_factory.mktemp("shared"), config_for(provider_server.url)) as running:
        yield _checking_responses(running)


@pytest.fixture
def start(provider, tmp_path):
    """Starts a gateway for this test alone."""
    with ExitStack() as stack:

        def start(config=None, *, extra="", bodies=True, database_url=None, env=None, args=(), fresh=False):
            config = config_for(provider.url, extra, bodies) if config is None else config
            env = {"COUNTERFOIL_DATABASE_URL": database_url, **(env or {})}
            return stack.enter_context(Gateway(tmp_path, config or None, args, env, fresh))

        yield start


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def docker_engine():
    with Engine() as engine:
        yield engine


@pytest.fixture
def docker(docker_engine):
    """Runs the test in the engine's network namespace. Its mock provider there is `docker.provider`."""
    docker_engine.provider.reset()
    with docker_engine.inside():
        yield docker_engine


def _new_database(request, folder):
    migrated = "database" in request.fixturenames
    if request.param == "sqlite":
        return sqlite.new_database(folder, "test.db") if migrated else f"sqlite:///{folder}/test.db"
    return request.getfixturevalue("postgres").new_database(migrated)


@pytest.fixture(params=DATABASES)
def database_url(request, tmp_path):
    return _new_database(request, tmp_path)


@pytest.fixture
def database(database_url, tmp_path):
    opened = open_database(tmp_path, database_url, create=True)
    yield opened
    opened.close()


@pytest.fixture(scope="module", params=DATABASES)
def any_gateway(request, provider_server, tmp_path_factory):
    """One gateway for a module's tests, on each database in turn.

    The module's `gateway_env()` may add variables. With `AT_NOON = True` there, the gateway's clock starts at noon.
    """
    folder = tmp_path_factory.mktemp(request.param)
    env = {"COUNTERFOIL_DATABASE_URL": _new_database(request, folder), **getattr(request.module, "gateway_env", dict)()}
    if getattr(request.module, "AT_NOON", False):
        env |= Clock(folder).env
    with Gateway(folder, config_for(provider_server.url), env=env) as running:
        yield _checking_responses(running)
