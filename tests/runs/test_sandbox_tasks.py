"""What is refused, and what is put right, before Harbor starts."""

import asyncio
import os

import pytest

from counterfoil.config.runs import SandboxSettings, read_sandbox
from counterfoil.core.errors import ConfigError
from counterfoil.runs.errors import RunError
from counterfoil.runs.harbor.docker import read_services
from counterfoil.runs.harbor.plugin.commands import Output
from counterfoil.runs.harbor.plugin.dockerfile import DockerfileError, ParsedDockerfile, read_dockerfile
from counterfoil.runs.harbor.trial import Harbor
from tests.support.harbor import harbor_env, run_trial, trial_in, write_task


@pytest.fixture(scope="module")
def harbor():
    return Harbor(SandboxSettings(), harbor_env())


def refusal(harbor, task):
    with pytest.raises(RunError) as caught:
        harbor.check_task(task, accept_host_tools=False)
    return f"{caught.value.error_type}: {caught.value}"


@pytest.mark.parametrize(
    "files",
    [
        {"environment/Dockerfile": "FROM ubuntu"},
        {"environment/docker-compose.yaml": "services: {}"},
        {"tests/Dockerfile": "FROM ubuntu"},
        {"task.toml": '[environment]\ndocker_image = "ubuntu"'},
        {"task.toml": '[[steps]]\nname = "a"\nverifier.environment.docker_image = "ubuntu"'},
    ],
)
def test_a_task_that_needs_an_image_runs_under_bubblewrap_only_if_the_hosts_tools_are_accepted(harbor, tmp_path, files):
    write_task(tmp_path, files=files)

    harbor.check_task(tmp_path, accept_host_tools=True)

    assert refusal(harbor, tmp_path).startswith("ImageRequiredError: The task needs an image")
    assert next(iter(files)) in refusal(harbor, tmp_path)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda task: (task / "task.toml").unlink(), "has no task.toml"),
        (lambda task: (task / "instruction.md").unlink(), "has no instruction.md"),
        (lambda task: (task / "task.toml").write_text("\n[agent"), "task.toml is not valid"),
        (lambda task: (task / "task.toml").write_text("agent.timeout_sec = 'soon'"), "agent.timeout_sec"),
        (lambda task: (task / "task.toml").write_text("a = " + "[" * 5000), "nested too deeply"),
        (lambda task: (task / "task.toml").write_text("#" * 2**21), "larger than 1 MB"),
        (lambda task: (task / "task.toml").write_text("environment.gpus = 1"), "asks for a GPU"),
        (lambda task: (task / "instruction.md").write_bytes(b"gr\xf6\xdfe"), "instruction.md is not UTF-8"),
        (lambda task: (task / "tests/up").symlink_to("../.."), "tests/up is a link that leads out"),
        (lambda task: os.mkfifo(task / "pipe"), "pipe is neither a file nor a directory"),
    ],
)
def test_a_broken_task_is_refused_with_the_cause(harbor, tmp_path, spoil, words):
    spoil(write_task(tmp_path))

    assert words in refusal(harbor, tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_task_saved_on_windows_becomes_the_clean_one(harbor, tmp_path, encoding):
    write_task(tmp_path, instruction="Größe?\nSay.\n")
    clean = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    for path, content in clean.items():
        path.write_text(content.decode(), encoding=encoding, newline="\r\n")

    harbor.check_task(tmp_path, accept_host_tools=False)

    assert {path: path.read_bytes() for path in clean} == clean


@pytest.mark.parametrize("engine", ["auto", "docker", "bubblewrap"])
def test_without_a_sandbox_nothing_runs(tmp_path, engine):
    write_task(tmp_path / "task", solve=f"touch {tmp_path}/ran")

    outcome = run_trial(trial_in(tmp_path), env={"PATH": str(tmp_path)}, engine=engine, bwrap=tmp_path / "absent")

    assert (outcome.error_type, (tmp_path / "ran").exists()) == ("NoSandboxError", False)
    assert ("Docker: it is not installed" in outcome.error) == (engine != "bubblewrap")


@pytest.mark.parametrize(
    "text",
    [
        "services: {main: {privileged: true}}",
        "services: {main: {volumes: ['/:/host']}}",
        "services: {main: {network_mode: host}}",
        "services: {main: {env_file: ../secret}}",
        "services: {main: {image: 'python:3.13-slim-bookworm'}}",
        "services: {db: {build: ..}}",
        "services: {db: {build: '${HOME}'}}",
        "services: {db: {build: {dockerfile: ../Dockerfile}}}",
        "services: {db: {build: {network: host}}}",
        "services: {db: !override {image: redis}}",
        "services: {counterfoil-gateway: {image: redis}}",
        "include: [../other.yaml]",
    ],
)
def test_a_compose_file_may_not_reach_for_the_host(tmp_path, text):
    path = tmp_path / "docker-compose.yaml"
    path.write_text("services: {main: {depends_on: [db]}, db: {build: ./db, expose: [5432]}, cache: {image: redis}}")
    assert list(read_services(path)) == ["main", "db", "cache"]

    path.write_text(text)

    with pytest.raises(RunError, match="may not have"):
        read_services(path)


def test_the_last_stage_of_a_dockerfile_gives_its_folder_variables_and_files(tmp_path):
    lines = [
        "FROM golang AS build\nENV GONE=1\nFROM ubuntu\nARG WHERE=srv",
        'ENV PATH="/opt/x:$PATH" \\\n  # a comment\n  TWO="a b"\nenv OLD style too',
        "WORKDIR /${WHERE}\nWORKDIR ${MISSING:-app}",
        "RUN <<EOF\nENV NOT=this\nEOF",
        'COPY --chown=1:1 *.txt ./\nCOPY ["../a.txt", "/b"]\nCOPY --from=build /x /y',
    ]
    (tmp_path / "Dockerfile").write_text("\n".join(lines))
    (tmp_path / "a.txt").touch()
    recipe = ParsedDockerfile({"PATH": "/bin"})

    read_dockerfile(tmp_path / "Dockerfile", recipe)

    assert (recipe.workdir, recipe.env) == ("/srv/app", {"PATH": "/opt/x:/bin", "TWO": "a b", "OLD": "style too"})
    assert recipe.copies == [(tmp_path / "a.txt", "/srv/app/./"), (tmp_path / "a.txt", "/b")]
    assert recipe.skipped == ["RUN <<EOF", "COPY --from=build /x /y"]


@pytest.mark.parametrize("text", ["COPY ../secret /", 'ENV A="', "ENV A=x\n" + "ENV A=$A$A\n" * 40])
def test_a_dockerfile_that_cannot_be_followed_names_its_line(tmp_path, text):
    (tmp_path / "secret").touch()
    (tmp_path / "environment").mkdir()
    (tmp_path / "environment/Dockerfile").write_text(text)

    with pytest.raises(DockerfileError, match=f"line `{text[:4]}"):
        read_dockerfile(tmp_path / "environment/Dockerfile", ParsedDockerfile({}))


def test_of_a_long_output_the_start_and_the_end_are_kept():
    async def output():
        kept = Output(10)
        await (await asyncio.create_subprocess_exec("seq", "-s", "", "100000", stdout=kept.write_fd)).wait()
        os.close(kept.write_fd)
        return kept.text()

    assert asyncio.run(output()) == "12345\n[488886 bytes of output are left out]\n0000\n"


def test_the_settings_paths_start_at_the_config_file(tmp_path):
    table = {"memory_mb": 64, "bwrap": "bin/bwrap", "agents": {"codex": "/opt/codex"}, "folders": ["../node"]}

    settings = read_sandbox(table, tmp_path)

    assert (settings.memory_mb, settings.bwrap) == (64, tmp_path / "bin/bwrap")
    assert (str(settings.agents["codex"]), settings.folders) == ("/opt/codex", (tmp_path.parent / "node",))
    assert read_sandbox({}, tmp_path) == SandboxSettings()


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({"engine": "none"}, 'runs.sandbox.engine: must be "auto"'),
        ({"memory": 1}, 'Did you mean "memory_mb"'),
        ({"disk_mb": "2G"}, "a whole number of megabytes"),
        ({"agents": {"my.module:Agent": "/x"}}, "Harbor's name for an agent"),
        ({"folders": ["/"]}, "cannot hold the root directory"),
    ],
)
def test_a_mistake_in_the_settings_is_named(tmp_path, table, words):
    with pytest.raises(ConfigError, match=words):
        read_sandbox(table, tmp_path)
