"""What the modules import: no cycles, and nothing heavy before a command needs it."""

import re
import subprocess
import sys
from graphlib import TopologicalSorter

import grimp
import pytest

from tests.support.samples import CHAT

HEAVY = {"aiohttp", "argon2", "cryptography", "fastapi", "opentelemetry", "pydantic", "sqlalchemy"}


@pytest.mark.parametrize("package", ["counterfoil", "counterfoil_sdk"])
def test_no_modules_import_each_other_in_a_cycle(package):
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph(package, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}

    assert any(imports.values())
    TopologicalSorter(imports).prepare()  # raises CycleError, which lists the modules


@pytest.mark.parametrize(
    ("code", "unneeded"),
    [
        (
            "import counterfoil.cli; counterfoil.cli.application()",
            HEAVY | {"counterfoil.config", "counterfoil.wire.registry"},
        ),
        ("import counterfoil.server.ephemeral", {"argon2", "cryptography", "fastapi", "opentelemetry"}),
        (
            "import counterfoil.server.node",
            {"counterfoil.batches", "counterfoil.wire.batches.apis", "counterfoil.oidc", "joserfc"},
        ),
        (
            "import counterfoil.server.node; counterfoil.wire.registry.get_registry()",
            {
                "google.auth",
                "counterfoil.wire.gemini.meter",
                "counterfoil.wire.gemini.chat_view",
                "counterfoil.wire.translate.fields",
                "tinytag",
            },
        ),
    ],
    ids=["help", "record", "serve", "protocols"],
)
def test_a_command_does_not_load_libraries_that_it_does_not_need(code, unneeded):
    command = [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
    loaded = subprocess.run(command, env={}, capture_output=True, text=True, check=True).stdout.split()

    assert unneeded.intersection(loaded) == set()


def test_a_new_server_loads_only_what_its_requests_need(start, provider):
    def loaded():
        return set(re.findall(r"^import time:.*\| +(\S+)$", gateway.output, re.M))

    gateway, provider.script = start(env={"PYTHONPROFILEIMPORTTIME": "1"}, fresh=True), CHAT.script
    probes = [gateway.http.get(f"/api/health{path}") for path in ("", "/ready", "/live")]
    assert CHAT.call(gateway).is_success
    libraries = {"aiohttp", "alembic", "dbos", "fastapi", "jinja2", "opentelemetry", "psycopg", "yaml"}
    libraries |= {"sqlalchemy.dialects.postgresql"}
    features = {"admin.schemas", "billing", "cli.runs", "runs.harbor", "scanning"}
    features |= {"wire.bedrock.meter", "wire.gemini.meter", "wire.translate.fields"}
    assert loaded() & (libraries | {f"counterfoil.{name}" for name in features}) == set()

    # A check with input goes to the API, which must answer as the server did without it.
    for probe in probes:
        assert gateway.http.get(probe.url, headers={"content-length": "0"}).json() == probe.json()
    assert "fastapi" in loaded()

    gateway.http.post("/api/api-keys", json={"name": "new"}).raise_for_status()
    gateway.http.get("/api/logs").raise_for_status()
    unused = {"aiohttp", "jinja2", "yaml", "counterfoil.runs.harbor", "counterfoil.billing.reconcile"}
    assert loaded() & unused == set()
