import gzip
import io
import os
import stat
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from counterfoil.runs.archives import unpack
from counterfoil.runs.errors import RunError

KINDS = {"file": tarfile.REGTYPE, "symlink": tarfile.SYMTYPE, "hardlink": tarfile.LNKTYPE, "pipe": tarfile.FIFOTYPE}


def as_tar(*entries):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as tar:
        for name, kind, content in entries:
            member = tarfile.TarInfo(name)
            member.type, member.mode = KINDS[kind], 0o4755
            member.size, member.linkname = (len(content), "") if kind == "file" else (0, content)
            tar.addfile(member, io.BytesIO(content.encode()))
    return buffer.getvalue()


def as_zip(*entries):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as zipped:
        for name, kind, content in entries:
            member = zipfile.ZipInfo(name)
            member.external_attr = (stat.S_IFLNK if kind == "symlink" else stat.S_IFREG | 0o755) << 16
            zipped.writestr(member, content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def unpacked(folder, archive):
    (folder / "archive").write_bytes(archive)
    unpack(folder / "archive", folder / "top", 1, lambda: None)
    return folder / "top"


@pytest.mark.parametrize("pack", [as_tar, as_zip])
def test_files_and_inner_links_arrive_and_litter_does_not(pack, tmp_path):
    litter = [(name, "file", "x") for name in ("__MACOSX/t/task.toml", "t/._run.sh", "t/.DS_Store")]
    top = unpacked(tmp_path, pack(("./t/größe/run.sh", "file", "true"), ("t/go", "symlink", "größe/run.sh"), *litter))
    assert sorted(path.name for path in top.rglob("*")) == ["go", "größe", "run.sh", "t"]
    assert ((top / "t/go").read_text(), stat.S_IMODE((top / "t/go").stat().st_mode)) == ("true", 0o755)


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_a_zip_that_does_not_name_its_encoding_keeps_its_names(encoding, tmp_path):
    name = "größe".encode(encoding)
    archive = as_zip(("Z" * len(name), "file", "x")).replace(b"Z" * len(name), name)
    assert [path.name for path in unpacked(tmp_path, archive).iterdir()] == ["größe"]


def test_a_zip_from_powershell_has_folders(tmp_path):
    assert (unpacked(tmp_path, as_zip(("t\\tests\\test.sh", "file", "x"))) / "t/tests/test.sh").read_text() == "x"


@pytest.mark.parametrize("pack", [as_tar, as_zip])
@pytest.mark.parametrize(
    ("entries", "reason"),
    [
        ([("../out", "file", "x")], "'../out' escapes its directory"),
        ([("a/../../out", "file", "x")], "escapes its directory"),
        ([("C:/out", "file", "x")], "escapes its directory"),
        ([("link", "symlink", "/")], "'link' links outside"),
        ([("a/link", "symlink", "../..")], "links outside"),
        ([("a/up", "symlink", ".."), ("link", "symlink", "a/up/..")], "links outside"),
        ([("link", "symlink", ".."), ("link/out", "file", "x")], "cannot be used"),
        ([("/".join("a" * 65), "file", "x")], "over 64 directories deep"),
        ([("a", "file", "0" * 600_000), ("b", "file", "0" * 600_000)], "inflates past the limit of 1 MiB"),
    ],
)
def test_an_unsafe_archive_is_refused_with_its_reason(pack, entries, reason, tmp_path):
    with pytest.raises(RunError, match=reason):
        unpacked(tmp_path, pack(*entries))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["archive", "top"]


@pytest.mark.parametrize(
    ("archive", "reason"),
    [
        (as_tar(("copy", "hardlink", "../archive")), "links outside"),
        (as_tar(("a", "file", "0" * 600_000), ("b", "hardlink", "a")), "inflates past"),
        (as_tar(("pipe", "pipe", "")), "device or a pipe"),
        (as_tar(("a" * (17 << 20), "file", "")), "header in the archive is over 16 MiB"),
        (gzip.compress(bytes(2 << 20)), "inflates past"),
        (as_tar(("a", "file", "x"))[:-5], "damaged"),
        (b"<html>Sign in</html>", "neither a tar.gz nor a zip"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_only_a_tar_can_hold_is_refused_too(archive, reason, tmp_path):
    with pytest.raises(RunError, match=reason):
        unpacked(tmp_path, archive)


PATHS = st.lists(st.sampled_from(["a", "b", "c", ".", ".."]), min_size=1, max_size=3).map("/".join)
ENTRIES = st.lists(st.tuples(PATHS, st.sampled_from(["file", "symlink", "symlink"]), PATHS), max_size=4)


@settings(max_examples=100)
@given(st.sampled_from([as_tar, as_zip]), ENTRIES, st.none() | st.tuples(st.integers(0, 400), st.integers(0, 255)))
@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_whatever_an_archive_holds_stays_inside_or_is_refused(pack, entries, damage):
    archive = bytearray(pack(*entries))
    if damage:
        archive[damage[0] % len(archive)] = damage[1]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "deep", "inside").resolve()
        folder.mkdir(parents=True)
        try:
            top = unpacked(folder, archive)
            assert all(Path(os.path.realpath(path)).is_relative_to(top) for path in top.rglob("*"))
        except RunError as error:
            assert error.error_type in ("UnsafeArchive", "InvalidArchive", "ArchiveTooLarge")
        assert {path.name for path in [*folder.iterdir(), *folder.parent.iterdir()]} == {"archive", "top", "inside"}
