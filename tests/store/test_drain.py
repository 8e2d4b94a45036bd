import signal
import zlib
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from random import Random

import pytest

from counterfoil.records.blobs import Blob
from counterfoil.records.record import Bodies
from counterfoil.store.journal import files
from counterfoil.store.journal.drain import JournalDrainer
from counterfoil.store.journal.files import FrameType, Journal
from counterfoil.store.journal.writer import JournalWriter
from counterfoil.store.logs import queries
from counterfoil.store.logs.filters import LogFilter
from tests.support.gateway import eventually
from tests.support.records import record


def written(database):
    with database.read() as connection:
        return queries.written_after(connection, LogFilter(), 10_000, last_id=0)


def leave_journal(root, content):
    folder = root / "01DEAD"
    folder.mkdir(parents=True)
    (folder / "000000000001.journal").write_bytes(content)


def test_a_journal_cut_at_any_byte_gives_its_whole_frames(database, tmp_path):
    root = tmp_path / "journal"
    whole = len(files.frame(FrameType.END, record("0000-a")))
    for cut in range(0, 2 * whole + 1, 7):
        frames = b"".join(files.frame(FrameType.END, record(f"{cut:04}-{name}")) for name in "ab")
        leave_journal(root, files.HEADER + frames[:cut])
        JournalDrainer(database, root).recover_abandoned()
        assert sum(row["request_id"].startswith(f"{cut:04}") for row in written(database)) == cut // whole


def test_a_damaged_journal_is_kept(database, tmp_path, caplog):
    content = files.HEADER + files.frame(FrameType.END, record("good")) + files.frame(FrameType.END, record("hurt"))
    leave_journal(tmp_path / "journal", content := content.replace(b"hurt", b"hart"))
    JournalDrainer(database, tmp_path / "journal").recover_abandoned()
    assert [row["request_id"] for row in written(database)] == ["good"]
    assert [path.read_bytes() for path in tmp_path.rglob("*.damaged")] == [content]
    assert "could not be read" in caplog.text


def old_frame(frame_type, record):
    new = files.frame(frame_type, record)
    return new[:5] + zlib.crc32(new[9:]).to_bytes(4, "little") + new[9:]


def readable(path):
    """The ids of the calls that ended, and whether damage was reported."""
    ids = []
    try:
        for found in files.read_records(path, FrameType.END):
            ids.append(found.request_id)
    except files.CorruptSegment:
        return ids, True
    return ids, False


@pytest.mark.parametrize("version", [1, 2])
def test_a_changed_byte_costs_only_its_own_record(tmp_path, version):
    random, path, ids = Random(version), tmp_path / "segment", [f"call-{number}" for number in range(8)]
    encode = files.frame if version == 2 else old_frame
    parts = [b"counterfoil-journal %d\n" % version]
    parts += [encode(FrameType.END, record(name, metadata={"pad": "x" * random.randrange(600)})) for name in ids]
    starts = [0, *accumulate(map(len, parts))]
    for index, part in enumerate(parts):
        others = ids[: max(index - 1, 0)] + ids[index:]
        # Every byte of a frame's type, length and checksum, and a sample of the others.
        for offset in [*range(9), *random.sample(range(20 if index == 0 else len(part)), 12)]:
            for change in {1, 128, random.randrange(4, 256), *([3] if version == 2 else [])}:
                content = bytearray(b"".join(parts))
                content[starts[index] + offset] ^= change
                path.write_bytes(content)
                assert readable(path) == (others, True), (index, offset, change)


def test_a_zeroed_block_costs_only_the_records_that_it_touches(tmp_path):
    frames = [files.frame(FrameType.END, record(str(number))) for number in range(6)]
    content, size = bytearray(files.HEADER + b"".join(frames)), len(frames[0])
    start = len(files.HEADER) + size + 30
    content[start : start + 2 * size] = bytes(2 * size)
    (tmp_path / "segment").write_bytes(content)
    assert readable(tmp_path / "segment") == (["0", "4", "5"], True)


@pytest.mark.parametrize("damage", ["type", "length", "payload", "cut"])
def test_content_that_looks_like_a_frame_is_no_record(tmp_path, damage):
    inner = files.frame(FrameType.END, record("forged"))
    outer = bytearray(files.frame(FrameType.END, record("outer", metadata={"inner": inner, "after": "text"})))
    outer[{"type": 0, "length": 4}.get(damage, -1)] ^= 64
    rest = outer[:-1] if damage == "cut" else outer + files.frame(FrameType.END, record("next"))
    (tmp_path / "segment").write_bytes(files.HEADER + rest)
    assert readable(tmp_path / "segment") == ([] if damage == "cut" else ["next"], True)


def test_a_start_after_a_crash_writes_all_but_the_damaged_record(start):
    gateway = start()
    gateway.stop(signal.SIGKILL)
    frames = [bytearray(files.frame(FrameType.END, record(f"call-{number}"))) for number in range(50)]
    frames[3][4] ^= 1  # in its length
    leave_journal(gateway.data_dir / "journal", content := files.HEADER + b"".join(frames))
    gateway = start()
    assert {row["request_id"] for row in gateway.rows(49, log_type="endpoint")} == {
        f"call-{number}" for number in range(50) if number != 3
    }
    assert [path.read_bytes() for path in gateway.data_dir.rglob("*.damaged")] == [content]
    assert "could not be read" in gateway.output


def test_the_journal_of_a_live_process_is_left_alone(database, tmp_path):
    journal = Journal(tmp_path / "journal")
    journal.begin(record("open"), room=0)
    drain = JournalDrainer(database, journal.root)
    drain.recover_abandoned()
    assert not written(database)
    journal.close()
    drain.recover_abandoned()
    assert len(written(database)) == 1


def test_writers_that_overlap_write_each_record_once_with_no_gap_in_the_ids(database, tmp_path):
    batches = [[record(str(number)) for number in range(first, first + 50)] for first in range(0, 200, 10)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(JournalDrainer(database, tmp_path).write, batches))
    assert [row["id"] for row in written(database)] == list(range(1, 241))


def test_a_journal_that_cannot_start_a_file_is_not_blamed_on_the_database(database, tmp_path, caplog):
    journal = Journal(tmp_path / "journal")
    journal.end(record("waiting"))
    writer, away = JournalWriter(journal, database), journal.directory.rename(tmp_path / "away")
    before = writer.written_until
    writer.start()
    eventually(lambda: "cannot start a file" in caplog.text)
    assert (written(database), writer.written_until) == ([], before)
    away.rename(journal.directory)
    eventually(lambda: written(database))
    writer.stop()
    assert "database" not in caplog.text


@pytest.mark.parametrize(
    ("calls", "text_bytes", "is_in_memory"), [(3, 10, True), (2001, 10, False), (40, 1 << 20, False)]
)
def test_a_backlog_waits_on_the_disk_and_not_in_memory(database, tmp_path, calls, text_bytes, is_in_memory):
    journal = Journal(tmp_path / "journal")
    bodies = Bodies(Blob.of(b'"%b"' % (b"a " * (text_bytes // 2))))
    for number in range(calls):
        journal.end(record(str(number), bodies=bodies))
    journal.seal()
    (path,) = journal.sealed()
    assert len(list(files.read_records(path, FrameType.END))) == calls
    ended = journal.take_ended(path)
    assert (ended is not None) == is_in_memory
    assert journal.take_ended(path) is None  # so a drain that failed leaves nothing in memory

    JournalDrainer(database, journal.root).drain_segment(path, ended)
    assert [row["request_id"] for row in written(database)] == list(map(str, range(calls)))
    assert journal.sealed() == []
    journal.close()
