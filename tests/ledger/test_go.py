"""An implementation that is not ours accepts what a running gateway hands out."""

import json
import subprocess
from base64 import b64decode, b64encode
from pathlib import Path

import msgspec
import pytest

from counterfoil.evidence.proofs import ConsistencyQuery, ProofService
from tests.support import sizes
from tests.support.ledger import flipped, open_signer
from tests.support.programs import TOOLS, missing
from tests.support.records import operator, record, write
from tests.support.samples import CHAT

LARGEST = sizes.size(35, full=100)


@pytest.fixture(scope="module")
def go_accepts(tmp_path_factory):
    root, folder = TOOLS / "go/usr", tmp_path_factory.mktemp("go")
    if not (root / "bin/go").exists():
        missing("scripts/install-test-tools found no apt-get to fetch Go with")
    env = {
        "HOME": str(folder),
        "GOPATH": str(root / "share/gocode"),
        "GOROOT": str((root / "bin/go").resolve().parents[1]),
    }
    env |= {"GO111MODULE": "off", "GOPROXY": "off", "CGO_ENABLED": "0"}
    build = [root / "bin/go", "build", "-o", folder / "outsider", Path(__file__).with_name("outsider.go")]
    subprocess.run(build, env=env, check=True)

    def accepts(key, claims):
        lines = b"\n".join(msgspec.json.encode({"key": key, **claim}) for claim in claims)
        done = subprocess.run([folder / "outsider"], input=lines, env={}, capture_output=True, check=True)
        return [verdict == b"ok" for verdict in done.stdout.splitlines()]

    return accepts


def test_go_accepts_checkpoints_receipts_and_consistency_proofs_and_no_forgery(go_accepts, start, provider):
    gateway, provider.script = start(), CHAT.script
    key, earlier = (gateway.http.get(f"/api/ledger/{name}").text for name in ("key", "checkpoint"))
    calls = [CHAT.call(gateway).headers["x-request-id"] for _ in range(20)]
    receipts = [gateway.http.get(f"/api/logs/{call}/receipt").json() for call in reversed(calls)]
    growth = gateway.http.get("/api/ledger/consistency", params={"from": earlier.split()[1]}).json() | {
        "earlier": earlier
    }
    assert go_accepts(key, [*receipts, growth]) == [True] * 21
    assert [json.loads(receipt["parts"]["usage"])["request_id"] for receipt in receipts] == calls[::-1]

    def other(value):
        return b64encode(flipped(b64decode(value))).decode()

    receipt = receipts[0]
    forgeries = [
        receipt | {"leaf": other(receipt["leaf"])},
        receipt | {"index": receipt["index"] - 1},
        receipt | {"checkpoint": receipt["checkpoint"].replace("\n", "\n1", 1)},
        growth | {"proof": [other(growth["proof"][0]), *growth["proof"][1:]]},
    ]
    assert go_accepts(key, forgeries) == [False] * 4


def test_go_accepts_the_stored_trees_of_every_size(go_accepts, database):
    checkpoints, claims, notes = open_signer(database), [], {}
    proofs = ProofService(operator(database), checkpoints)
    for size in range(2, LARGEST + 1):
        write(database, [record(str(size))])
        notes[size] = proofs.checkpoint()
        for earlier in range(2, size + 1) if size in (16, 17, LARGEST) else {2, size // 2 + 1, size}:
            claims.append(proofs.receipt(str(earlier)))
            claims.append(proofs.consistency(ConsistencyQuery(**{"from": earlier})) | {"earlier": notes[earlier]})
    assert go_accepts(str(checkpoints.key), claims) == [True] * len(claims)
