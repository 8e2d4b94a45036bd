"""Sends finished Harbor jobs to a server, for `counterfoil runs import`."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from counterfoil.cli.runs.client import JOBS, ApiClient, RequestRefused
from counterfoil.cli.terminal import counted, printable, say
from counterfoil.core.clock import to_us
from counterfoil.formats.harbor import RESULT, FoundTrial, MissingTrials, find_trials
from counterfoil.runs.external.schemas import FILE_PATH, MAX_FILES, MAX_REPORT_BYTES
from counterfoil.wire.jsontext import JsonObject

_ROUTES = "/sandbox/harbor/v2/external-jobs"
_TRAJECTORIES = ("agent/trajectory*.json", "steps/*/agent/trajectory*.json")
_MAX_LABEL = 256
_FOR_PATHS = 1 << 20  # the part of a request that is not the files' text
_BAD_TRIAL = ("invalid_request", "request_too_large")


class FoundJob(NamedTuple):
    """A job's directory, with its readable trials, oldest first."""

    directory: Path
    trials: list[FoundTrial]
    missing: int  # trials that are damaged, or have left nothing


def find_jobs(directories: Sequence[Path]) -> list[FoundJob]:
    """Return the jobs that have a readable trial. Name the damaged trials, and leave them out."""
    missing: dict[Path, int] = {}  # by the directory of a trial, or of a job
    jobs: defaultdict[Path, dict[str, FoundTrial]] = defaultdict(dict)
    for found in [found for directory in directories for found in find_trials(directory)]:
        if isinstance(found, MissingTrials):
            say(f"Skipped {found.directory}: {found.reason}.")
            missing[found.directory.resolve()] = found.number
        else:
            jobs[found.directory.resolve().parent].setdefault(_trial_name(found), found)
    by_job = Counter[Path]()
    for directory, number in missing.items():
        by_job[directory if directory in jobs else directory.parent] += number
    return [FoundJob(path, sorted(trials.values(), key=_start), by_job[path]) for path, trials in jobs.items()]


async def import_jobs(server: ApiClient, jobs: Sequence[FoundJob], *, as_json: bool) -> None:
    for found in jobs:
        job_id, added = await _import_job(server, found)
        result = (await server.get(f"{JOBS}/{job_id}"))["result"]
        count = len(result["trials"]) if result else 0
        if as_json:
            print(json.dumps({"job_id": job_id, "trials": count}), flush=True)
        else:
            print(printable(f"{found.directory.name} is the job {job_id}: {counted(count, 'trial')}, {added:,} new."))
            print(printable(f"For the scores:\n  {server.command('report', job_id)}"))


async def _import_job(server: ApiClient, found: FoundJob) -> tuple[str, int]:
    """Send the trials that the server lacks. Return the job's id and their number."""
    directory, trials, missing = found
    names = {"harbor_job_id": _label(_harbor_job_id(directory, trials[0])), "task_slug": _label(directory.name or "/")}
    job = await server.post(_ROUTES, json={"origin": "import", "planned_trials": len(trials) + missing, **names})
    route, reported, added = f"{_ROUTES}/{job['job_id']}", set(job["reported_trials"]), 0
    new = [trial for trial in trials if _trial_name(trial) not in reported]
    if not job["is_own"]:
        if new:
            say(f"{job['job_id']} lacks {counted(len(new), 'trial')}. Only the key that opened it can add to it.")
        return job["job_id"], 0
    for trial in new:
        added += await _send(server, route, trial)
    if job["origin"] == "import" or job["status"] != "running":  # otherwise its Harbor is still at work
        await server.post(f"{route}/finish")
    return job["job_id"], added


async def _send(server: ApiClient, route: str, trial: FoundTrial) -> bool:
    body = {"trial_name": _trial_name(trial), "files": dict(_read_files(trial.directory))}
    try:
        await server.post(f"{route}/results", json=body)
    except RequestRefused as error:
        if error.code not in _BAD_TRIAL:
            raise
        say(f"Skipped {trial.directory}: {error}")
        return False
    return True


def _harbor_job_id(directory: Path, first: FoundTrial) -> str:
    """Return what tells this job from every other, wherever its directory is moved."""
    with suppress(OSError, ValueError, RecursionError):  # users delete that file, and older versions have no id in it
        if isinstance(job_id := _json_object(directory / RESULT).get("id"), str) and job_id:
            return job_id
    return first.result.config.job_id or first.result.id or _trial_name(first)


def _read_files(directory: Path) -> Iterator[tuple[str, str]]:
    """Yield the path and text of a trial's result and trajectories, with those in which a trajectory continues."""
    root, room = directory.resolve(), MAX_REPORT_BYTES - _FOR_PATHS
    paths = [root / RESULT, root / "agent/exit-code.txt"]
    paths += sorted(path for pattern in _TRAJECTORIES for path in root.glob(pattern))
    for count, path in enumerate(paths):
        name = path.relative_to(root).as_posix()
        try:
            if not path.exists():
                continue
            if name != RESULT and not (path.resolve() == path and path.is_file()):
                raise ValueError("it is a link or a special file")  # an agent could point one at any file here
            if not re.fullmatch(FILE_PATH, name):
                raise ValueError("its name has unusual characters")
            if count >= MAX_FILES or path.stat().st_size > room or len(json.dumps(text := _text(path))) > room:
                raise ValueError(f"a trial may have {MAX_FILES} files, and {MAX_REPORT_BYTES >> 20} MB in all")
            following = _json_object(path).get("continued_trajectory_ref") if path.suffix == ".json" else None
        except (OSError, ValueError, RecursionError) as error:
            say(f"Left out {directory / name}: {error}.")
            continue
        if isinstance(following, str) and (next_path := path.parent / Path(following).name) not in paths:
            paths.append(next_path)
        room -= len(json.dumps(text))
        yield name, text


def _text(path: Path) -> str:
    content = path.read_bytes()
    return content.decode(json.detect_encoding(content))


def _json_object(path: Path) -> JsonObject:
    if not isinstance(document := json.loads(path.read_bytes()), dict):
        raise ValueError("it is not a JSON object")
    return document


def _trial_name(trial: FoundTrial) -> str:
    return _label(trial.result.trial_name or trial.directory.name)


def _label(text: str) -> str:
    return (text if text.isprintable() else ascii(text))[:_MAX_LABEL]


def _start(trial: FoundTrial) -> int:
    return to_us(trial.result.started_at) if trial.result.started_at else 0
