"""Moves a job's directory to the artifact store, and has the ledger vouch for it."""

import hashlib
import os
import shutil
from functools import cached_property
from pathlib import Path

from counterfoil.access.secrets import ANY_KEY
from counterfoil.errors import ConfigError
from counterfoil.formats.job_folder import MANIFEST, RECEIPT, STATUS, manifest_of
from counterfoil.runs.claim import Claim
from counterfoil.runs.harbor.results import mask_keys
from counterfoil.runs.materialize import file_name
from counterfoil.runs.proxy_files import write_proxy_files
from counterfoil.runs.workshop import Workshop, logger_of
from counterfoil.services.jobs import history
from counterfoil.services.jobs.views import status_of
from counterfoil.services.proofs import ProofService
from counterfoil.store.jobs.rows import Job, TrialRow
from counterfoil.store.jobs.shelf import Shelf, ShelfUnavailable
from counterfoil.wire import jsontext


class Publishing:
    def __init__(self, shop: Workshop, claim: Claim, folder: Path) -> None:
        self._shop = shop
        self._claim = claim
        self._folder = folder

    @cached_property
    def _shelf(self) -> Shelf:
        return Shelf(self._claim.job.shelf, self._shop.desk.data_dir)

    def folder_of(self, trial: TrialRow) -> Path:
        return self._folder / f"{trial.id}-{file_name(trial.name)}-{file_name(trial.task)}"

    def mask_leftovers(self) -> None:
        """A worker that was killed masked nothing, and only it knew its trials' keys."""
        mask_keys(self._folder, ANY_KEY)

    def shelve(self, trial: TrialRow) -> None:
        """At once, since the job may end on another worker. What fails here is tried again by `finish`."""
        self._claim.confirm()  # the folder of a worker that woke too late may be its successor's by now
        try:
            self._move(self.folder_of(trial))
        except (ShelfUnavailable, ConfigError) as error:
            logger_of(self._claim.job).warning("The files of %s stay on this worker for now. %s", trial.id, error)

    def discard(self, trial: TrialRow) -> None:
        if (folder := self.folder_of(trial)).exists():
            shutil.rmtree(folder)
        self._shelf.remove(self._name(folder))

    def finish(self, ended: Job) -> None:
        shop, claim = self._shop, self._claim
        self._folder.mkdir(parents=True, exist_ok=True)
        claim.patiently(shop.desk.await_records)
        claim.patiently(lambda: write_proxy_files(shop.desk.database, ended, self._folder))
        status = claim.write(lambda connection: status_of(connection, ended))
        self._publish(STATUS, jsontext.dumps(status))
        manifest = manifest_of(ended.id, self._digests())
        vouched = {"status": ended.status, "usage": status["usage"], "manifest": hashlib.sha256(manifest).hexdigest()}
        row_id = claim.write(lambda connection: history.audit(shop.desk, connection, ended, "publish", **vouched))
        receipt = claim.patiently(lambda: ProofService(shop.desk, shop.notary).receipt(row_id))
        self._publish(MANIFEST, manifest)
        self._publish(RECEIPT, jsontext.dumps(receipt | {"key": str(shop.notary.key)}))

    def _digests(self) -> dict[str, str]:
        """Of what the store gives back."""
        digests = {}
        for path in self._shelf.sizes(job_id := self._claim.job.id):
            digest = hashlib.sha256()
            for chunk in self._shelf.chunks(f"{job_id}/{path}"):
                digest.update(chunk)
            digests[path] = digest.hexdigest()
        return digests

    def _publish(self, name: str, content: bytes) -> None:
        """With whatever else is still here."""
        self._folder.mkdir(exist_ok=True)
        (self._folder / name).write_bytes(content)
        self._move(self._folder)

    def _move(self, top: Path) -> None:
        """Only plain files: a link could lead anywhere on this machine."""
        if not top.exists():
            return
        for folder, _, names in os.walk(top):
            for path in (Path(folder, name) for name in names):
                if not path.is_symlink() and path.is_file():
                    self._shelf.put(path, self._name(path))
        shutil.rmtree(top)

    def _name(self, path: Path) -> str:
        inside = os.fsencode(path.relative_to(self._folder)).decode(errors="backslashreplace")
        return f"{self._claim.job.id}/{inside}"
