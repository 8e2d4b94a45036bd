"""Erases and cleans up on a full disk. test_erasure.py runs this with a small file system as the data directory."""

import base64
import json
import random
import sys
from contextlib import suppress

from counterfoil.core.clock import now_us
from counterfoil.records.record import Labels
from tests.support.gateway import Gateway, config_for, eventually
from tests.support.records import bodies, prose, record, write
from tests.support.sinks import database_of


def fill(gateway):
    with suppress(OSError), (gateway.data_dir / "filler").open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))


def add_run(database, name, calls, size):
    """Each call has an image, which does not compress, so that a large run needs more room than the reserve has."""
    dice = random.Random(name)
    for number in range(calls):
        content = bodies(
            {"text": prose(500, f"{name} {number}"), "data": base64.b64encode(dice.randbytes(size)).decode()}
        )
        write(
            database, [record(f"{name}-{number}", timestamp_us=now_us(), labels=Labels(name, "0" * 32), bodies=content)]
        )


def main(folder):
    with Gateway(folder, config_for("http://127.0.0.1:9/v1")) as gateway:
        eventually((gateway.data_dir / "reserve").exists)
        database = database_of(gateway)
        for run in (("large", 60, 100_000), ("small", 5, 100), ("other", 40, 100)):
            add_run(database, *run)
        eventually(database.shrink)
        database.close()

        fill(gateway)
        assert gateway.http.post("/api/api-keys", json={"name": "no room"}).status_code == 503
        reply = gateway.http.post("/api/logs/erase", json={"run": "large"})
        assert reply.json() == {"erased": 60, "shared_pieces": 1, "note": reply.json().get("note")}, reply.text
        assert "full disk" not in reply.json()["note"]

        gateway.stop()
        fill(gateway)
        done = gateway.run("erase", "--run", "small", "--json")
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout)["erased"] == 5

        (gateway.data_dir / "filler").unlink()
        gateway.start()
        fill(gateway)
        reply = gateway.http.delete("/api/logs/cleanup?older_than_days=0")
        assert reply.json() == {"deleted": 105}, reply.text
        (gateway.data_dir / "filler").unlink()
        assert gateway.run("verify").returncode == 0


if __name__ == "__main__":
    main(sys.argv[1])
