"""What a task finds in a bubblewrap sandbox, and what comes out. One real trial serves every test here."""

import json
import time
from types import SimpleNamespace

import pytest

from tests.support.harbor import run_trial, saved, trial_in, write_task
from tests.support.provider import Provider

KEY = "cf-leased-0123456789abcdef"
CORRELATION_ID = "${HOME}"

TOML = """
artifacts = [{ source = "/app", destination = "app", exclude = ["*.tmp"] }, "/logs/agent/link"]
[environment]
network_mode = "no-network"
env = { STOLEN = "${OPERATOR_SECRET:-nothing}", KEY = "${OPENAI_API_KEY}", URL = "${OPENAI_BASE_URL}" }
"""
SOLVE = """
env > env
id -un > user
cat given.txt > given
python3 ask.py "$URL/models" > gateway
python3 ask.py {other} > other
tail -n +3 /proc/net/dev | cut -d: -f1 > interfaces
grep CapEff /proc/self/status > capabilities
cat {lent}/tool {lent}/data/secret {lent}/counterfoil.toml {outside} > read
for path in /usr/x {lent}/x /dev/x /proc/sys/kernel/hostname /opt/x; do echo > $path && echo $path; done > written
ls /tests > tests
python3 forks.py > forks
kill -KILL 1; kill -STOP 1; kill -INT 1
(sleep 0.05; echo still here; touch /tmp/lived; sleep 600) &
ln -s {outside} link; ln -s {outside} /logs/agent/link; ln -s / root; mkfifo pipe; ln env same-env
printf '\\0%s' "$KEY" > binary
truncate -s 3M large; touch scrap.tmp
echo "$KEY"
"""
TEST = """
for _ in $(seq 100); do [ -e /tmp/lived ] || sleep 0.05; done
echo "{\\"reward\\": 0.5, \\"lived\\": $(ls /tmp/lived | wc -l)}" > /logs/verifier/reward.json
"""
ASK = """
import sys, urllib.request
try:
    print(urllib.request.urlopen(sys.argv[1]).read().decode())
except OSError as error:
    print(error)
"""
FORKS = """
import os, signal
children = []
try:
    while len(children) < 100:
        children.append(os.fork() or signal.pause())
finally:
    print(len(children))
    for child in children:
        os.kill(child, 9)
        os.waitpid(child, 0)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sandbox")
    lent, outside = folder / "lent", folder / "outside"
    (lent / "data").mkdir(parents=True)
    for path in lent / "tool", lent / "data/secret", lent / "counterfoil.toml", outside:
        path.write_text(f"the host's {path.name}\n")
    with Provider() as gateway, Provider() as other:
        gateway.replies(b"from the gateway")
        files = {"environment/given.txt": "given", "environment/ask.py": ASK, "environment/forks.py": FORKS}
        solve = SOLVE.format(other=other.url, lent=lent, outside=outside)
        write_task(folder / "task", solve, TEST, toml=TOML, files=files)
        trial = trial_in(folder, key=KEY, gateway_url=gateway.origin, correlation_id=CORRELATION_ID)
        began = time.time()
        outcome = run_trial(
            trial,
            hidden=[lent / "data", lent / "counterfoil.toml"],
            env={"OPERATOR_SECRET": "the operator's"},
            folders=(lent,),
            processes=20,
            artifacts_mb=2,
        )
    assert outcome.error is None
    app = saved(trial, "artifacts/app")
    return SimpleNamespace(**locals(), said=lambda name: (app / name).read_text().strip())


def test_the_outcome_has_the_rewards_and_the_four_phases_in_order(run):
    assert (run.outcome.reward, run.outcome.sandbox) == (0.5, "bubblewrap")
    assert list(run.outcome.phases) == ["environment_setup", "agent_setup", "agent_execution", "verifier"]
    moments = [run.began * 1e6, *(moment for span in run.outcome.phases.values() for moment in span), time.time() * 1e6]
    assert moments == sorted(moments)


def test_a_background_process_lives_from_one_command_to_the_next(run):
    assert run.outcome.rewards["lived"] == 1


def test_the_agent_has_the_files_of_the_environment_but_not_the_tests(run):
    assert (run.said("given"), run.said("tests"), run.said("user")) == ("given", "", "root")


def test_the_gateway_is_all_that_can_be_reached(run):
    assert (run.said("gateway"), run.said("interfaces")) == ("from the gateway", "lo")
    assert "refused" in run.said("other")
    assert ([request.path for request in run.gateway.received], run.other.received) == (["/v1/models"], [])


def test_the_agent_gets_the_ids_verbatim_and_nothing_of_the_servers_environment(run):
    env = dict(line.split("=", 1) for line in run.said("env").splitlines())
    assert env["SANDBOX_CORRELATION_ID"] == env["HARBOR_TRACE_ID"] == CORRELATION_ID
    assert (env["SANDBOX_JOB_ID"], env["STOLEN"]) == ("job-1", "nothing")


def test_only_what_is_lent_and_not_hidden_can_be_read_and_none_of_it_written(run):
    assert (run.said("read"), run.said("written")) == ("the host's tool", "/opt/x")
    assert int(run.said("capabilities").split()[1], 16) == 0


def test_processes_are_limited(run):
    assert 10 < int(run.said("forks")) < 20


def test_only_plain_files_come_out_and_the_rest_is_listed(run):
    assert not [path for path in run.trial.directory.rglob("*") if path.is_symlink() or path.is_fifo()]
    assert run.said("same-env") == run.said("env")
    assert not {"large", "scrap.tmp"} & {path.name for path in run.app.iterdir()}
    notes = saved(run.trial, "left-out.txt").read_text()
    assert f"'/app/link': a link to '{run.outside}'" in notes
    assert "'/app/large': past the limit that artifacts_mb sets" in notes
    manifest = json.loads(saved(run.trial, "artifacts/manifest.json").read_text())
    assert {entry["source"]: entry["status"] for entry in manifest}["/logs/agent/link"] == "failed"


def test_no_file_holds_the_key_or_what_a_link_pointed_to(run):
    everything = b"".join(path.read_bytes() for path in run.trial.directory.rglob("*") if path.is_file())
    assert KEY.encode() not in everything
    assert b"the host's outside" not in everything
    assert run.said("binary") == "\0" + "*" * len(KEY)
    assert KEY not in repr(run.trial)
