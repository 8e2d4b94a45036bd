"""The job on the Counterfoil server that stands for Harbor's, and the requests that keep it up to date."""

import json
import logging
import os
import re
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from counterfoil_sdk.connections import Backend
from counterfoil_sdk.errors import BackendError
from counterfoil_sdk.settings import parse_setting, refuse_plain_http

logger = logging.getLogger(__name__)

URL, API_KEY = "COUNTERFOIL_URL", "COUNTERFOIL_API_KEY"
RECEIPT = "counterfoil.json"  # in a trial's directory

_ROUTES = "/sandbox/harbor/v2/external-jobs"
_TRAJECTORIES = ("agent/trajectory*.json", "steps/*/agent/trajectory*.json")
_ACCEPTED_NAME = re.compile(r"\w[\w.-]{0,99}", re.ASCII)
_MAX_REPORT_BYTES = 31 << 20
_MAX_FILES = 200
_HEARTBEAT_SECONDS = 60
_RETRY_SECONDS = 120
_TIMEOUT_SECONDS = 30
_FINISH_SECONDS = 600  # the server writes a file of all the job's calls


def read_setting(variable: str, kind: str, value: object = None) -> Any:
    """Parse a value, by default the variable's, as the SDK's setting `kind`. Return None if there is none."""
    try:
        return parse_setting(kind, given) if (given := value or os.environ.get(variable)) else None
    except ValueError as error:
        raise ValueError(f"{variable}: {error}") from None


class ServerJob:
    """A job on the server that the environment names. Its methods block, and raise BackendError."""

    def __init__(self) -> None:
        url, key = read_setting(URL, "backend_url"), read_setting(API_KEY, "api_key")
        if not (url and key):
            raise ValueError(f"Set {URL} to the server's URL, and {API_KEY} to a key from `counterfoil keys create`.")
        refuse_plain_http(url, bool(read_setting("COUNTERFOIL_ALLOW_INSECURE", "allow_insecure")))
        self.url: str = url
        self.id = ""
        self.reported: set[str] = set()  # the trials whose results the server has
        self._key = key
        self._has_ended = threading.Event()

    def open(self, fields: Mapping[str, object]) -> None:
        """Find or create the job, and keep it alive until `finish`."""
        job = self._request("POST", _ROUTES, {"origin": "plugin", **fields}, retry_seconds=0)
        self.id, self.reported = job["job_id"], set(job["reported_trials"])
        threading.Thread(target=self._send_heartbeats, name="counterfoil-heartbeat", daemon=True).start()

    def lease_key(self, trial_name: str, agent: str, model: str | None) -> str:
        task = trial_name.rpartition("__")[0] or trial_name  # cut short by Harbor. The result has the whole name
        trial = {"trial_name": trial_name, "harbor_agent": agent, "model": model, "task": task}
        return str(self._request("POST", f"{_ROUTES}/{self.id}/keys", trial)["api_key"])

    def calls(self, trial_name: str, error_type: str | None) -> dict[str, Any]:
        query = {"trial_name": trial_name, **({"error_type": error_type} if error_type else {})}
        return self._request("GET", f"{_ROUTES}/{self.id}/calls?{urlencode(query)}")

    def report(self, directory: Path) -> None:
        """Send a trial's result and trajectories, and save its metered cost beside them."""
        self.reported.discard(directory.name)  # the result of an earlier try no longer stands
        body = {"trial_name": directory.name, "files": dict(_read_files(directory))}
        trial = self._request("POST", f"{_ROUTES}/{self.id}/results", body)
        if trial["claimed_cost_usd"] is None and not trial["cost_unknown"]:  # or else it ran without this job's keys
            receipt = {"version": 1, "job_id": self.id, "trial_id": trial["trial_id"], "usage": trial["usage"]}
            (directory / RECEIPT).write_text(json.dumps(receipt, indent=4), encoding="utf-8")
        self.reported.add(directory.name)

    def finish(self) -> dict[str, Any]:
        """End the job, and return its status."""
        self._has_ended.set()
        return self._request("POST", f"{_ROUTES}/{self.id}/finish", timeout=_FINISH_SECONDS)

    def finish_if_interrupted(self) -> None:
        if not self._has_ended.is_set():
            try:
                self._request("POST", f"{_ROUTES}/{self.id}/finish?interrupted=true", retry_seconds=0)
            except BackendError as error:
                logger.warning("counterfoil: %s will end by itself in ten minutes. %s", self.id, error)

    def _send_heartbeats(self) -> None:
        while not self._has_ended.wait(_HEARTBEAT_SECONDS):
            try:
                self._request("POST", f"{_ROUTES}/{self.id}/heartbeat")
            except BackendError as error:
                logger.warning("counterfoil: the trials' keys were not renewed. %s", error)

    def _request(
        self,
        method: str,
        path: str,
        body: object = None,
        retry_seconds: float = _RETRY_SECONDS,
        timeout: float = _TIMEOUT_SECONDS,
    ) -> dict[str, Any]:
        """Send a request, and repeat it while the server restarts. All of these routes are safe to repeat."""
        deadline = time.monotonic() + retry_seconds
        while True:
            try:
                with closing(Backend(self.url, self._key, timeout)) as backend:
                    return backend.request(method, path, body)
            except BackendError as error:
                if error.status not in (None, 502, 503, 504) or time.monotonic() >= deadline:
                    raise
            time.sleep(1)


def _read_files(directory: Path) -> Iterator[tuple[str, str]]:
    """Yield the path and text of a trial's result and trajectories. An agent may have replaced them with links."""
    root, room = directory.resolve(), _MAX_REPORT_BYTES
    paths = [root / "result.json", root / "agent/exit-code.txt"]
    paths += sorted(path for pattern in _TRAJECTORIES for path in root.glob(pattern))
    for path in [path for path in paths if path.is_file() and path.resolve() == path][:_MAX_FILES]:
        name = path.relative_to(root)
        is_accepted = path.stat().st_size < room and all(map(_ACCEPTED_NAME.fullmatch, name.parts))
        text = path.read_text(encoding="utf-8", errors="replace") if is_accepted else None
        if text is None or (size := len(json.dumps(text))) > room:
            logger.warning("counterfoil: %r is too large or has an unusual name, so it is not sent.", str(path))
            continue
        room -= size
        yield name.as_posix(), text
