"""What the maker of fixtures and their tests share: the files of one release, and how answers are compared."""

import json
import lzma
import socket
import tarfile
from contextlib import suppress
from pathlib import Path

from tests.support.gateway import eventually

FIXTURES = Path(__file__).with_name("fixtures")

# A spool's records and a member's Langfuse key go only to the URL that they were stored with, so its port is fixed.
FIXED_PORT = 18781
FIXED_URL = f"http://127.0.0.1:{FIXED_PORT}"
PROVIDER_ORIGIN = "PROVIDER_ORIGIN"  # stands for the mock provider in a stored config file
DIMENSIONS = ("day", "workspace", "member", "key", "tag", "run", "provider", "model")


class Fixture:
    """One archive of a release: the files that it wrote, and in expected.json what it said about them."""

    def __init__(self, release, name, folder):
        self.folder = folder
        with tarfile.open(release / f"{name}.tar.xz") as archive:
            archive.extractall(folder, filter="data")
        self.expected = json.loads((folder / "expected.json").read_text())


def pack(target, folder, names, expected):
    """Write the archive that `Fixture` reads, from the named files and directories of `folder`."""
    (folder / "expected.json").write_text(json.dumps(expected, indent=1))

    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(target, "w:xz", preset=9 | lzma.PRESET_EXTREME) as archive:
        for name in [*names, "expected.json"]:
            archive.add(folder / name, name, filter=anonymous)


def wait_for_fixed_port():
    """Wait while another run of these tests has the port."""

    def is_free():
        with suppress(OSError), socket.create_server(("127.0.0.1", FIXED_PORT)):
            return True

    eventually(is_free, timeout=60)


class OnFixedPort:
    """Makes a mock server listen at FIXED_URL."""

    def server_bind(self):
        wait_for_fixed_port()
        self.server_address = ("127.0.0.1", FIXED_PORT)
        super().server_bind()


def _with_sorted_groups(fields):
    """Groups of equal cost come in no fixed order."""
    for name in fields.keys() & {"by_model", "by_provider", "groups"}:
        fields[name].sort(key=lambda group: [str(group.get(dimension)) for dimension in DIMENSIONS])
    return fields


def answer(gateway, path):
    reply = gateway.http.get(path)
    assert reply.is_success, f"{path}: {reply.text}"
    is_json = reply.headers["content-type"] == "application/json"
    return reply.json(object_hook=_with_sorted_groups) if is_json else reply.text


def printed(install, *args, stdin=""):
    """Return the JSON that a command prints."""
    done = install.run(*args, stdin=stdin)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def differences(old, new, place=""):
    """Return each place where a value of `old` has changed or vanished. An object may have gained fields."""
    if isinstance(old, dict) and isinstance(new, dict):
        gone = [f"{place}.{key} is gone" for key in old if key not in new]
        return gone + [each for key in old if key in new for each in differences(old[key], new[key], f"{place}.{key}")]
    if isinstance(old, list) and isinstance(new, list):
        if len(old) != len(new):
            return [f"{place} had {len(old)} items, and has {len(new)}"]
        return [each for index, item in enumerate(old) for each in differences(item, new[index], f"{place}[{index}]")]
    is_same = old == new and isinstance(old, bool) == isinstance(new, bool)
    return [] if is_same else [f"{place} was {old!r}, and is {new!r}"]


def assert_unchanged(old, new):
    found = differences(old, new)
    assert not found, "\n".join(found)
