"""Everything that an install has kept, with what is compressed or indexed laid open."""

import zstandard

from counterfoil.store.database import is_sqlite, open_database
from counterfoil.store.logs.details import DetailsCodec
from counterfoil.store.schema import metadata


def database_of(gateway):
    return open_database(gateway.data_dir, gateway.env.get("COUNTERFOIL_DATABASE_URL"), create=False)


def query(database, sql):
    with database.read() as connection:
        return connection.exec_driver_sql(sql).all()


def blob_texts(database):
    return [zstandard.decompress(data[1:]) for (data,) in query(database, "SELECT data FROM blobs")]


def indexed_words(database):
    with database.read() as connection:
        if not is_sqlite(connection):
            return connection.exec_driver_sql("SELECT unnest(tsvector_to_array(words)) FROM blob_words").scalars().all()
        connection.exec_driver_sql(
            "CREATE VIRTUAL TABLE IF NOT EXISTS temp.terms USING fts5vocab(main, blob_words, row)"
        )
        return connection.exec_driver_sql("SELECT term FROM temp.terms").scalars().all()


def files_in(folder):
    contents = []
    for path in folder.rglob("*"):
        try:
            contents.append(path.read_bytes() if path.is_file() and path.suffix != ".toml" else b"")
        except FileNotFoundError:
            continue  # a journal file that has just been drained
    return b"\n".join(contents)


def everything_kept(gateway):
    """In lower case, as the index has it: every file, the server's output, and the database decoded."""
    kept = [files_in(gateway.folder)]
    database = database_of(gateway)
    details = [DetailsCodec().details(packed) for (packed,) in query(database, "SELECT details FROM request_logs")]
    tables = [query(database, f"SELECT * FROM {name}") for name in metadata.tables]
    kept += [
        *blob_texts(database),
        repr([details, indexed_words(database), [list(map(tuple, rows)) for rows in tables]]).encode(),
    ]
    database.close()
    return b"\n".join(kept).lower()


def bytes_on_disk(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
