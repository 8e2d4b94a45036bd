"""The first start of a server with several workers."""

import socket

import httpx2
import psycopg
import pytest

from tests.support import launcher
from tests.support.gateway import ADMIN_KEY, NO_CERTIFICATES, Gateway, config_for, eventually
from tests.support.people import bearer


def test_no_worker_is_healthy_before_the_first_key_works(provider, postgres, tmp_path):
    url = postgres.new_database(migrated=True)
    gateway = Gateway(tmp_path, config_for(provider.url), env={"COUNTERFOIL_DATABASE_URL": url})
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with (
        psycopg.connect(url) as blocker,
        (tmp_path / "output.log").open("wb") as output,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, verify=NO_CERTIFICATES) as http,
    ):
        blocker.execute("LOCK TABLE api_keys IN SHARE MODE")  # the last worker waits here to add the key
        process = launcher.launch(["serve", "--port", str(port), "--workers", "2"], tmp_path, gateway.env, output)
        try:
            waiting = "SELECT 1 FROM pg_locks WHERE relation = 'api_keys'::regclass AND NOT granted"
            eventually(lambda: blocker.execute(waiting).fetchone(), timeout=60)
            with pytest.raises(httpx2.TimeoutException):
                http.get("/api/health", timeout=0.5)
            blocker.rollback()
            assert http.get("/api/health", timeout=30).status_code == 200
            assert http.get("/api/api-keys", headers=bearer(ADMIN_KEY)).status_code == 200
        finally:
            process.terminate()
            process.wait(60)
