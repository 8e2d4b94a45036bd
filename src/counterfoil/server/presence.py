"""The thread that tells the other nodes that this one is alive, and how far its records are written."""

import logging
import os
import socket
import threading
import time

from counterfoil.clock import now_us
from counterfoil.errors import StoreUnavailable
from counterfoil.store.database import Database
from counterfoil.store.nodes import Node, await_nodes, state_node
from counterfoil.store.writer import Writer

logger = logging.getLogger(__name__)

_BEAT_SECONDS = 0.4
_LAST_BEAT_SECONDS = 2


class Presence:
    """On SQLite there is nobody to tell."""

    def __init__(self, database: Database, writer: Writer, node_id: str, url: str, local_url: str) -> None:
        self._database = database
        self._writer = writer
        self._node = Node(node_id, socket.gethostname(), os.getpid(), url, local_url, seen_us=0, catch_ups=0)
        self._told_at = 0.0
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._keep_beating, name="presence", daemon=True)

    def start(self) -> None:
        if self._database.is_shared:
            self._beat()
            self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(_LAST_BEAT_SECONDS)

    def await_records(self) -> None:
        """Returns once every call that has ended, on any living node, is in the database."""
        if self._database.is_shared:
            await_nodes(self._database, but=self._node.id)
        self._writer.catch_up()

    def _keep_beating(self) -> None:
        while not self._stopping.wait(_BEAT_SECONDS):
            try:
                self._beat()
            except StoreUnavailable as error:
                logger.debug("%s. To the others, this node falls silent.", error)

    def _beat(self) -> None:
        has_caught_up = self._writer.written_until > self._told_at
        node = self._node._replace(seen_us=now_us(), catch_ups=self._node.catch_ups + has_caught_up)
        with self._database.write() as connection:
            state_node(connection, node)
        self._node = node
        if has_caught_up:
            self._told_at = time.monotonic()
