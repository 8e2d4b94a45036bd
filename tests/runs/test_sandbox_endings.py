"""The ways in which a real trial ends badly."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
import uuid
from pathlib import Path

import psutil
import pytest

from tests.support.harbor import harbor_env, run_trial, saved, trial_in, write_task
from tests.support.provider import Provider

CALL_THE_GATEWAY = "printf 'GET /begun HTTP/1.0\\r\\n\\r\\n' > /dev/tcp/127.0.0.1/8780"
CALLER = """
import pathlib, sys, threading
from counterfoil.config.runs import SandboxSettings
from counterfoil.runs.harbor.job import Trial
from counterfoil.runs.harbor.trial import Harbor
folder, url, harbor, bwrap = map(str, sys.argv[1:])
folder = pathlib.Path(folder)
trial = Trial(folder / "task", folder / "job", "oracle", None, (), None, url, "c", "j", None, False, True)
settings = SandboxSettings(engine="bubblewrap", bwrap=pathlib.Path(bwrap))
print(Harbor(settings, {"COUNTERFOIL_HARBOR": harbor}).run(trial, threading.Event()))
"""


@pytest.fixture
def begun():
    """Stands in for the gateway, and sets its event when a sandbox calls."""
    with Provider() as gateway:
        gateway.event = threading.Event()
        gateway.script = lambda exchange: gateway.event.set()
        yield gateway


def alive(mark):
    return [each for each in psutil.process_iter(["cmdline"]) if mark in " ".join(each.info["cmdline"] or [])]


def test_an_agent_past_the_operators_time_is_ended_and_still_graded_in_what_its_dockerfile_gives(tmp_path):
    dockerfile = 'FROM ubuntu\nENV ANSWER=42\nWORKDIR /srv\nCOPY data/ in/\nCOPY a.txt .\nRUN apt-get install -y "x"\n'
    files = {"environment/Dockerfile": dockerfile, "environment/data/b.txt": "4", "environment/a.txt": "2"}
    test = '[ "$(cat /srv/answer) $(pgrep -c sleep)" = "42 42 0" ] && echo 1 > /logs/verifier/reward.txt'
    solve = 'echo "$ANSWER $(cat in/b.txt a.txt)" > answer; sleep 600'
    write_task(tmp_path / "task", solve, test, toml="[agent]\ntimeout_sec = 900", files=files)
    trial = trial_in(tmp_path, accept_host_tools=True)

    outcome = run_trial(trial, agent_seconds=0.7)

    assert (outcome.error_type, outcome.reward) == ("AgentTimeoutError", 1)
    assert "0.7 seconds" in outcome.error
    assert "has no effect: RUN apt-get" in saved(trial, "trial.log").read_text()


def test_processes_that_together_pass_the_memory_limit_are_killed(tmp_path):
    hold = """python3 -c 'import time; held = b"x" * (40 << 20); time.sleep(600)' &"""
    write_task(tmp_path / "task", f"{hold}\n{hold}\n{hold}\nwait", toml="[environment]\nmemory_mb = 100")

    outcome = run_trial(trial_in(tmp_path, timeout_sec=30))

    assert (outcome.error_type, outcome.reward) == ("MemoryLimitError", 0)
    assert "100 MB" in outcome.error


def test_a_full_disk_is_named_as_the_cause(tmp_path):
    write_task(tmp_path / "task", "head -c 50M /dev/zero > /tmp/large")

    outcome = run_trial(trial_in(tmp_path), disk_mb=4)

    assert (outcome.error_type, outcome.reward) == ("DiskLimitError", None)


def test_what_harbor_refuses_is_said_without_a_traceback(tmp_path):
    write_task(tmp_path / "task", toml='[environment]\nnetwork_mode = "sometimes"')

    outcome = run_trial(trial_in(tmp_path))

    assert outcome.error_type == "HarborError"
    assert "network_mode" in outcome.error
    assert "Traceback" not in outcome.error


def test_a_trial_ends_at_its_deadline_whatever_it_is_doing(tmp_path):
    write_task(tmp_path / "task", "sleep 600")

    assert run_trial(trial_in(tmp_path), trial_seconds=0.2).error_type == "TrialTimeoutError"


def test_a_stopped_trial_keeps_what_was_written_and_leaves_no_process(tmp_path, begun):
    mark = uuid.uuid4().hex
    solve = f"echo so far | tee /logs/artifacts/notes; setsid sh -c 'sleep 600; : {mark}' & {CALL_THE_GATEWAY}; wait"
    write_task(tmp_path / "task", solve)
    trial = trial_in(tmp_path, gateway_url=begun.origin)

    outcome = run_trial(trial, stop=begun.event)

    assert (outcome.error_type, outcome.reward, alive(mark)) == ("CancelledError", None, [])
    assert saved(trial, "agent/oracle.txt").read_text() == "so far\n"
    assert saved(trial, "artifacts/logs/artifacts/notes").read_text() == "so far\n"


def as_another_user(env):
    """Root's home folder, where Python may be, is laid out again so that others can enter it."""
    if os.geteuid():
        return []
    command = [env["COUNTERFOIL_BWRAP"], "--dev-bind", "/", "/", "--tmpfs", Path.home()]
    harbors = Path(env["COUNTERFOIL_HARBOR"], "bin/python").resolve().parents[1]
    for path in sys.base_prefix, harbors, Path(__file__).parents[2]:
        command += ["--dir", Path(path).parent, "--ro-bind", path, path]
    return [*command, "setpriv", "--reuid=4242", "--regid=4242", "--clear-groups"]


def test_harbor_and_the_sandbox_of_an_ordinary_user_die_with_a_killed_caller(begun, request):
    folder, env = Path(tempfile.mkdtemp()), harbor_env()
    request.addfinalizer(lambda: shutil.rmtree(folder))
    folder.chmod(0o777)
    write_task(folder / "task", f"setsid sleep 600 & {CALL_THE_GATEWAY}; wait")
    command = [sys.executable, "-c", CALLER, folder, begun.origin, env["COUNTERFOIL_HARBOR"], env["COUNTERFOIL_BWRAP"]]

    with psutil.Popen([*as_another_user(env), *command], env={"HOME": str(folder)}, stdout=subprocess.PIPE) as started:
        while not begun.event.wait(0.1):
            assert started.poll() is None, started.stdout.read()
        family = [started, *started.children(recursive=True)]
        names = {each.name() for each in family}
        next(each for each in family if each.cmdline()[0] == sys.executable).kill()

    assert {"bwrap", "solve.sh"} <= names
    _, left = psutil.wait_procs([each for each in family if each.is_running()], timeout=10)
    assert [each for each in left if each.status() != psutil.STATUS_ZOMBIE] == []
