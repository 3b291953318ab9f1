"""The connection to the SQLite file, and the migration of its schema."""

import json
import os
import sqlite3
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ..errors import HostError, UsageError
from ..file_trees import hash_text
from ..names import create_state_directory

FORMAT_VERSION = 3  # schema/N.sql migrates a ledger from format N - 1 to format N
FILE = "ledger.sqlite3"

Row = sqlite3.Row
RecordType = TypeVar("RecordType", bound=NamedTuple)


class Database:
    """Shared by the threads of one process, and never across a fork."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._lock = threading.RLock()
        self._is_transaction_durable = False
        path = create_state_directory(root) / FILE
        self._log_path = f"{path}-wal"
        self._connection = sqlite3.connect(path, timeout=60, isolation_level=None, check_same_thread=False)
        self._connection.row_factory = Row
        self.load_text = lru_cache(maxsize=512)(self._read_text)
        try:
            # With a write-ahead log, a commit survives a crash of any process without an fsync.
            self._connection.execute("PRAGMA journal_mode = WAL")
            self._connection.execute("PRAGMA synchronous = NORMAL")
            if (stored_format := self.fetch_scalar("PRAGMA user_version")) < FORMAT_VERSION:
                stored_format = self._migrate_schema()
        except sqlite3.DatabaseError as error:
            raise HostError(f"The ledger {path} cannot be opened: {error}.") from None
        if stored_format != FORMAT_VERSION:
            raise UsageError(
                f"{path} has format {stored_format}, and this Ratchet knows format {FORMAT_VERSION}. Upgrade Ratchet."
            )

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    @contextmanager
    def transaction(self, mode: str = "IMMEDIATE", *, durable: bool = False) -> Iterator[None]:
        """Run the block atomically. Mode DEFERRED gives a reader a consistent snapshot while a run is writing.

        If this block or a nested one is `durable`, the outermost block flushes to disk before it returns.
        """
        with self._lock:
            if self._connection.in_transaction:
                self._is_transaction_durable |= durable
                yield
                return
            self._is_transaction_durable = durable
            self._connection.execute(f"BEGIN {mode}")
            with self._connection:
                yield
            durable = self._is_transaction_durable
        if durable:
            self.sync_to_disk()

    def sync_to_disk(self) -> None:
        """Flush all committed transactions to disk. Call it, outside a transaction, before reporting one.

        A commit only appends to the write-ahead log, so one call covers the commits of every thread and
        process. It does not hold the connection's lock, and other threads keep committing meanwhile.
        """
        # SQLite keeps its POSIX locks on the database and -shm files, so closing this descriptor drops none.
        with open(self._log_path, "rb", buffering=0) as log:
            os.fdatasync(log)

    def fetch_all(self, query: str, *parameters: Any) -> list[Row]:
        with self._lock:
            return self._connection.execute(query, parameters).fetchall()

    def fetch_one(self, query: str, *parameters: Any) -> Row | None:
        return next(iter(self.fetch_all(query, *parameters)), None)

    def fetch_scalar(self, query: str, *parameters: Any) -> Any:
        row = self.fetch_one(query, *parameters)
        return row[0] if row else None

    def fetch_records(self, record_type: type[RecordType], source: str, *parameters: Any) -> list[RecordType]:
        """Select just the columns that are fields of `record_type`. `source` is the query after FROM."""
        query = f"SELECT {', '.join(record_type._fields)} FROM {source}"
        with self._lock:
            cursor = self._connection.cursor()
            cursor.row_factory = None
            return list(map(record_type._make, cursor.execute(query, parameters)))

    def insert_row(self, table: str, **values: Any) -> int:
        query = f"INSERT INTO {table} ({', '.join(values)}) VALUES ({', '.join('?' * len(values))})"
        with self._lock:
            return self._connection.execute(query, [*map(_encode_value, values.values())]).lastrowid or 0

    def update_rows(self, table: str, where: Mapping[str, Any], **values: Any) -> None:
        assignments, condition = (
            ", ".join(f"{name} = ?" for name in values),
            " AND ".join(f"{name} = ?" for name in where),
        )
        self.fetch_all(
            f"UPDATE {table} SET {assignments} WHERE {condition}",
            *map(_encode_value, values.values()),
            *where.values(),
        )

    def store_text(self, text: str) -> str:
        """Store `text`, deduplicated by its hash, and return the hash."""
        key = hash_text(text)
        self.fetch_all("INSERT OR IGNORE INTO texts VALUES (?, ?)", key, _encode_value(text))
        return key

    def _read_text(self, key: str) -> str:
        return str(self.fetch_scalar("SELECT text FROM texts WHERE hash = ?", key))

    def _migrate_schema(self) -> int:
        """Create or upgrade the schema in one transaction, and return the resulting format."""
        with self.transaction():
            # Read it again, because another process may have migrated in the meantime.
            stored_format: int = self.fetch_scalar("PRAGMA user_version")
            for version in range(stored_format + 1, FORMAT_VERSION + 1):
                # executescript would end the transaction.
                for statement in (
                    Path(__file__).with_name("schema").joinpath(f"{version}.sql").read_text().split(";\n")
                ):
                    self._connection.execute(statement)
            self._connection.execute(f"PRAGMA user_version = {max(stored_format, FORMAT_VERSION)}")
        return max(stored_format, FORMAT_VERSION)


def _encode_value(value: Any) -> Any:
    if isinstance(value, dict | list | tuple):
        return json.dumps(value)
    if isinstance(value, str) and not value.isascii():
        # SQLite rejects a lone surrogate, which JSON can encode.
        return value.encode(errors="replace").decode()
    return value
