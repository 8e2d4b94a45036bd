"""Real agents under `record` and `replay`, and Harbor's verdict on a trajectory."""

import json
import shutil
import subprocess

from tests.support.gateway import COMMAND, PROVIDER_KEY, config_for
from tests.support.jail import PORT_INSIDE, installed
from tests.support.provider import Provider


def validated(path):
    command = [installed("harbor/bin/python"), "-m", "harbor.utils.trajectory_validator", path]
    done = subprocess.run(command, env={"HARBOR_TELEMETRY": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(path.read_text())


def files_of(jail):
    return {path.name: path.read_bytes() for path in jail.workspace.iterdir() if path.is_file()}


def recorded_and_replayed(jail, command, env, script, *options):
    """Gives the files that both runs left, the receipt, what the provider got, and the recording as a trajectory."""
    (jail.home / "counterfoil.toml").write_text(config_for(f"http://127.0.0.1:{PORT_INSIDE}/v1"))
    options = options or ("--config", "/home/agent/counterfoil.toml")
    recording = [COMMAND, "record", "--budget", "9", "--out", "/home/agent/run.cfr", *options]
    with Provider() as provider:
        provider.script = script
        first = jail.run([*recording, "--", *command], provider.server_port, env | {"MOCK_KEY": PROVIDER_KEY})
    assert first.returncode == 0, first.stdout + first.stderr
    files = files_of(jail)
    shutil.rmtree(jail.workspace)
    jail.workspace.mkdir()
    again = jail.run([COMMAND, "replay", "/home/agent/run.cfr", "--", *command], provider.server_port, env)
    assert again.returncode == 0, again.stderr
    assert f"replayed {len(provider.received)} of {len(provider.received)} calls" in again.stderr
    assert files_of(jail) == files
    subprocess.run([COMMAND, "export", "run.cfr", "-o", "run.atif"], cwd=jail.home, env={}, check=True)
    return files, first.stderr, provider.received, validated(jail.home / "run.atif")


def observations(trajectory):
    return [
        result["content"] for step in trajectory["steps"] for result in step.get("observation", {}).get("results", [])
    ]
