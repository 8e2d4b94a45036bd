"""Jobs in the Docker sandbox, on a real engine. The tests' own servers are all that there is to reach."""

import json
import threading
from types import SimpleNamespace

import pytest

from tests.support.codex import calls, says, tool_results, turn
from tests.support.docker import HOST, IMAGE
from tests.support.gateway import Gateway, config_for
from tests.support.harbor import SOLVE, TEST, fetch, harbor_env, lent, run_trial, trial_in, write_task
from tests.support.provider import Provider
from tests.support.runs import ORACLE, downloaded, ended, packed, submit, upload
from tests.support.samples import completion

AGENT = '''
import json, os, urllib.request
from harbor.agents.nop import NopAgent

class Asker(NopAgent):
    """Calls the gateway from Harbor's process, and then from the container."""

    async def run(self, instruction, environment, context):
        url, key = os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"]
        body = json.dumps({"model": "scripted", "messages": []}).encode()
        urllib.request.urlopen(urllib.request.Request(f"{url}/chat/completions", body, {"x-api-key": key}))
        ask = "import sys, urllib.request as r; r.urlopen(sys.argv[1].replace('/v1', '/api/health'))"
        await environment.exec(f'python -c "{ask}" $URL && echo 42 > answer.txt', env={"URL": url})
'''


def dockerfile(*lines):
    return {"environment/Dockerfile": "\n".join([f"FROM {IMAGE}", "WORKDIR /app", *lines])}


def write_tasks(folder, allowed, denied):
    direct = f"import http.client as c; c.HTTPConnection('{HOST}', {denied.server_port}, 2).request('GET', '/')"
    build = dockerfile(f"RUN {fetch(allowed, '/build')} > built", "RUN chown nobody /app", "USER nobody")
    compose = f"""
services:
  main: {{depends_on: [files]}}
  files: {{image: "{IMAGE}", command: [python, -m, http.server, "80"], working_dir: /etc}}
"""
    sibling = "python -c \"import urllib.request as r; r.urlopen('http://files/passwd')\""
    solve = f"""
for _ in $(seq 100); do {sibling} && touch sibling && break; sleep 0.2; done
{fetch(allowed, "/agent")}; {fetch(denied, "/agent")}; python -c "{direct}"
[ -e sibling ] && cp built answer.txt"""
    files = build | {"environment/docker-compose.yaml": compose}
    write_task(folder / "online", solve, f"{fetch(allowed, '/tests')} && {TEST}", files=files)
    write_task(folder / "unbuildable", files=dockerfile("RUN echo no such package; exit 3"))
    hog = "python -c 'held = b\"x\" * (400 << 20)'"
    write_task(folder / "hungry", f"{hog} && {SOLVE}", toml="[environment]\nmemory_mb = 100")


@pytest.fixture(scope="module")
def world(docker_engine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("docker")
    (folder / "agents").mkdir()
    (folder / "agents/asker.py").write_text(AGENT)
    with docker_engine.inside(), Provider(host=HOST) as allowed, Provider(host=HOST) as denied:
        allowed.replies(b"42")
        settings = f"""
[runs.sandbox]
engine = "docker"
allow_hosts = ["{HOST}:{allowed.server_port}"]

[runs.sandbox.custom_agents.asker]
import_path = "asker:Asker"
path = "agents"
"""
        config = config_for(docker_engine.provider.url, settings + lent("codex"))
        with Gateway(folder, config, env=harbor_env() | docker_engine.env) as gateway:
            yield SimpleNamespace(gateway=gateway, allowed=allowed, denied=denied)


def assert_nothing_is_left(docker):
    assert docker.docker("container", "ls", "--all", "--quiet") == ""
    assert docker.docker("network", "ls", "--quiet", "--filter=type=custom") == ""


def test_a_dataset_builds_and_runs_and_its_infrastructure_failures_are_not_scored(world, docker, tmp_path):
    write_tasks(tmp_path / "tasks", world.allowed, world.denied)
    job = submit(world.gateway, upload(world.gateway, packed(tmp_path / "tasks")), ORACLE, n_concurrent=3)

    result = ended(world.gateway, job)["result"]

    hungry, online, unbuildable = result["trials"]
    assert (online["error"], online["reward"], online["sandbox"], online["used_host_tools"]) == (
        None,
        1,
        "docker",
        False,
    )
    assert [request.path for request in world.allowed.received] == ["/build", "/agent", "/tests"]
    assert world.denied.received == []
    assert [(each["error_type"], each["fault"], each["reward"]) for each in (hungry, unbuildable)] == [
        ("MemoryLimitError", "infrastructure", None),
        ("SandboxBuildFailedError", "infrastructure", None),
    ]
    assert "\nno such package\n" in unbuildable["error"]
    [agent] = result["agents"]
    assert [agent[name] for name in ("trials", "scored", "infrastructure_errors", "mean_reward")] == [3, 1, 2, 1]
    [log] = downloaded(world.gateway, job, tmp_path).glob("*/network.log")
    assert f"1 {HOST}:{world.denied.server_port} not in allow_hosts\n" in log.read_text()
    assert_nothing_is_left(docker)


def answers_any_agent(exchange):
    if exchange.path.endswith("/responses"):
        return exchange.stream(turn([calls("exec_command", cmd=SOLVE), says("Done.")][len(tool_results(exchange))]))
    plan = {"analysis": "", "plan": "", "commands": [{"keystrokes": f"{SOLVE}\n", "duration": 0.5}]}
    return exchange.reply(completion(text=json.dumps(plan)))


def test_agents_in_the_container_and_in_harbors_process_reach_the_gateway(world, docker, tmp_path):
    docker.provider.script = answers_any_agent
    agents = [{"name": name, "harbor_agent": name, "model": "scripted"} for name in ("codex", "terminus-2", "asker")]
    agents[1]["kwargs"] = {"max_turns": 1, "temperature": 0.25}
    job = submit(world.gateway, upload(world.gateway, packed(write_task(tmp_path))), *agents, n_concurrent=3)

    trials = ended(world.gateway, job)["result"]["trials"]

    assert [(each["error"], each["reward"], each["usage"]["requests"]) for each in trials] == [
        (None, 1, 2),
        (None, 1, 1),
        (None, 1, 1),
    ]
    assert [request.json.get("temperature") for request in docker.provider.received].count(0.25) == 1


def test_a_stopped_trial_leaves_no_container(docker, tmp_path):
    call = "printf 'GET /begun HTTP/1.0\\r\\n\\r\\n' > /dev/tcp/counterfoil-gateway/8780"
    write_task(tmp_path / "task", f"{call}; sleep 600", toml=f'[environment]\ndocker_image = "{IMAGE}"')
    begun = threading.Event()
    docker.provider.script = lambda exchange: begun.set()

    outcome = run_trial(trial_in(tmp_path, gateway_url=docker.provider.origin), begun, env=docker.env, engine="docker")

    assert outcome.error_type == "CancelledError"
    assert_nothing_is_left(docker)
