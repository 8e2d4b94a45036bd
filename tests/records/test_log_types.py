"""A copy of the product with one more `LogTypeSpec`, and no other change, handles records of that type."""

import shutil
from pathlib import Path

import httpx2
import pytest

import counterfoil
from counterfoil.core.clock import DAY_US, now_us
from counterfoil.records.log_types import LogTypeSpec
from counterfoil.store.journal.files import Journal
from tests.support import sqlite
from tests.support.gateway import Gateway
from tests.support.people import PASSWORD, add_member
from tests.support.records import bodies, record

REGISTRATION = 'LogTypeSpec("toy", "Toy Calls"),'


@pytest.fixture
def gateway(tmp_path):
    """A server of the changed copy, which finds two toy records and a model call in a journal."""
    copy = shutil.copytree(Path(counterfoil.__file__).parent, tmp_path / "src" / "counterfoil")
    registry = copy / "records" / "log_types.py"
    registry.write_text(registry.read_text().replace("_SPECS = (", f"_SPECS = ({REGISTRATION}"))
    gateway = Gateway(tmp_path, env={"PYTHONPATH": str(copy.parent)}, fresh=True)
    gateway.data_dir.mkdir(mode=0o700)
    sqlite.new_database(gateway.data_dir)
    journal = Journal(gateway.data_dir / "journal")
    for name, log_type, days in (("new", "toy", 0), ("old", "toy", 10), ("model", "endpoint", 0)):
        fields = {"timestamp_us": now_us() - days * DAY_US, "bodies": bodies({"wind": name}, "It spins.")}
        journal.end(record(name, log_type=log_type, endpoint=f"/toys/{name}", **fields))
    journal.close()
    with gateway:
        yield gateway


def request_ids(gateway, **filters):
    return {row["request_id"] for row in gateway.http.get("/api/logs", params=filters).json()["items"]}


def test_one_registration_is_enough_for_a_new_log_type(gateway):
    assert gateway.row("new")["request_body"] == {"wind": "new"}
    assert request_ids(gateway) == {"new", "old", "model"}
    assert request_ids(gateway, log_type="toy") == {"new", "old"}
    assert request_ids(gateway, log_type="toy", content="old") == {"old"}
    assert gateway.http.get("/api/logs", params={"log_type": "unregistered"}).status_code == 422

    add_member(gateway, "ada", role="admin", password=PASSWORD)
    with httpx2.Client(base_url=gateway.url, headers={"origin": gateway.url}, trust_env=False) as console:
        assert console.post("/login", data={"name": "ada", "password": PASSWORD}).status_code == 303
        assert 'href="/logs?tab=toy">Toy Calls</a>' in console.get("/logs").text
        tab = console.get("/logs?tab=toy").text
        assert "/toys/new" in tab
        assert "/toys/model" not in tab
        assert "It spins." in console.get("/logs/call?id=new").text
        assert "/logs/call?id=new" in console.get("/runs/view?id=run").text

    gateway.set_logging(log_retention_days=5)
    swept = gateway.run("sweep")
    assert swept.returncode == 0, swept.stderr
    assert request_ids(gateway, log_type="toy") == {"new"}

    verified = gateway.run("verify")
    assert verified.returncode == 0, verified.stdout + verified.stderr
    assert "toy" in verified.stdout  # among the types of the purge


def test_a_type_that_members_may_not_read_cannot_be_part_of_their_runs():
    with pytest.raises(ValueError, match="cannot be restricted"):
        LogTypeSpec("secret", "Secrets", is_restricted=True)
