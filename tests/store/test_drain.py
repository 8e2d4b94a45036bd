from concurrent.futures import ThreadPoolExecutor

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
