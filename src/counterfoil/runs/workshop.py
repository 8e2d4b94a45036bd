"""What a process needs to run jobs."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from counterfoil.access.install_secret import InstallSecret
from counterfoil.access.keyring import Keyring
from counterfoil.config.runs import JobSettings
from counterfoil.records.gate import LiveGate
from counterfoil.runs.harbor.trial import Harbor
from counterfoil.services.desk import Desk
from counterfoil.services.notary import Notary
from counterfoil.store.jobs.removal import WORK_FOLDER
from counterfoil.store.jobs.rows import Job
from counterfoil.tracing.trials import TrialTrace

_MAX_ERROR = 4000


@dataclass(frozen=True)
class Workshop:
    settings: JobSettings
    desk: Desk  # the operator's
    keyring: Keyring
    gate: LiveGate
    secret: InstallSecret
    notary: Notary
    harbor: Harbor
    trace: Callable[[TrialTrace], None]
    gateway_url: Callable[[], str]

    @property
    def folder(self) -> Path:
        return self.desk.data_dir / WORK_FOLDER

    def storable(self, error: str, *secrets: str | None) -> str:
        """An error may quote an archive's names or an agent's output."""
        text = self.gate.current.knowing(*secrets).text(error)[:_MAX_ERROR]
        return text.encode(errors="backslashreplace").decode().replace("\0", "\\0")


def logger_of(job: Job) -> logging.LoggerAdapter[logging.Logger]:
    labels = {"correlation_id": job.correlation_id, "job_id": job.id}
    return logging.LoggerAdapter(logging.getLogger("counterfoil.runs"), labels)
