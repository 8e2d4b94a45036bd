"""What `counterfoil serve` was asked for."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from counterfoil.config import Config
from counterfoil.gateway.ports import Sink
from counterfoil.server.stopping import SHORT_GRACE_SECONDS
from counterfoil.services.desk import Desk


class Sample(Protocol):
    """What `counterfoil demo` adds to a server."""

    def sink(self, sink: Sink) -> Sink: ...

    async def run(self, desk: Desk, url: str, link: str) -> None: ...


@dataclass(frozen=True)
class Options:
    config: Config
    data_dir: Path
    database_url: str | None
    host: str
    port: int
    env: Mapping[str, str]
    log_format: str = "text"
    log_level: str | None = None
    workers: int = 1
    grace_seconds: float = SHORT_GRACE_SECONDS
    tls_cert: Path | None = None
    tls_key: Path | None = None
    public_url: str | None = None
    sample: Sample | None = None
