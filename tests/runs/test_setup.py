"""`counterfoil runs setup`. The installation that succeeds is the one that scripts/install-test-tools makes."""

import re
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from counterfoil.config.runs import SandboxSettings
from counterfoil.core.errors import ConfigError, HttpError
from counterfoil.runs.errors import RunError
from counterfoil.runs.harbor import install as installer
from counterfoil.runs.harbor.host import HARBOR_VERSION
from counterfoil.runs.harbor.install import install
from counterfoil.runs.harbor.trial import Harbor
from tests.support.gateway import COMMAND
from tests.support.harbor import harbor_env, lent


def test_a_second_setup_installs_nothing_and_says_what_runs_will_have(tmp_path):
    (tmp_path / "counterfoil.toml").write_text(lent("codex"))
    env = harbor_env() | {"HOME": str(tmp_path), "PATH": str(tmp_path)}

    done = subprocess.run([COMMAND, "runs", "setup"], env=env, cwd=tmp_path, capture_output=True, text=True)

    assert (done.returncode, done.stderr) == (0, "")
    harbor = Path(env["COUNTERFOIL_HARBOR"]).resolve()
    assert done.stdout.startswith(f"Harbor {HARBOR_VERSION} is in {harbor}.\nSandbox: bubblewrap.")
    assert re.search(r"codex: found at /.*/codex\.\nAgent claude-code: missing\. Install `claude`", done.stdout)


def test_without_a_sandbox_setup_says_how_to_get_one(tmp_path):
    env = harbor_env() | {"HOME": str(tmp_path), "PATH": str(tmp_path), "COUNTERFOIL_BWRAP": ""}

    with pytest.raises(RunError, match="apt install bubblewrap"):
        install(env, print)


def test_a_setup_that_fails_half_way_counts_as_none_and_the_next_starts_afresh(tmp_path):
    python = Path(harbor_env()["COUNTERFOIL_HARBOR"], "bin/python").resolve()
    (tmp_path / "python3").symlink_to(python)
    env = {"HOME": str(tmp_path), "PATH": str(tmp_path), "PIP_NO_INDEX": "1", "PIP_CONFIG_FILE": "/dev/null"}
    folder = tmp_path / f".cache/counterfoil/harbor-{HARBOR_VERSION}"
    (folder / f"lib/python3.13/site-packages/harbor-{HARBOR_VERSION}.dist-info").mkdir(parents=True)
    (folder / "bin").mkdir()
    (folder / "bin/python").symlink_to(python)
    (folder / "unfinished").touch()
    with pytest.raises(HttpError, match="Run `counterfoil runs setup`") as refusal:
        Harbor(SandboxSettings(), env).check_installed()
    assert (refusal.value.status, refusal.value.code) == (503, "harbor_not_installed")

    with pytest.raises(ConfigError, match=r"(?s)run this again.*No matching distribution"):
        install(env, print)

    assert (folder / "unfinished").exists()
    assert not list(folder.rglob("*.dist-info"))


def test_setup_finds_a_pip_when_its_own_environment_has_none_and_uv_is_not_on_the_path(tmp_path):
    venv.create(tmp_path / "tool", symlinks=True)  # without pip, as uv makes one
    [packages] = tmp_path.glob("tool/lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if entry.name.partition("-")[0] != "pip":
            (packages / entry.name).symlink_to(entry)
    (tmp_path / "python3").symlink_to(Path(harbor_env()["COUNTERFOIL_HARBOR"], "bin/python").resolve())
    env = {"HOME": str(tmp_path), "PATH": str(tmp_path), "PIP_NO_INDEX": "1", "PIP_CONFIG_FILE": "/dev/null"}
    command = [tmp_path / "tool/bin/python", "-m", "counterfoil", "runs", "setup"]

    done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)

    # Tests have no index to download from, so pip's own answer is as far as this can get.
    assert "No matching distribution found for uv==" in done.stderr


def test_a_folder_that_is_not_ours_is_left_alone(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/thesis.txt").write_text("kept")

    with pytest.raises(ConfigError, match="is left as it is"):
        install({"COUNTERFOIL_HARBOR": str(tmp_path / "mine")}, print)

    assert (tmp_path / "mine/thesis.txt").read_text() == "kept"


def test_every_package_is_pinned_by_version():
    pins = Path(installer.__file__).with_name("requirements.txt").read_text().splitlines()

    assert f"harbor=={HARBOR_VERSION}" in pins
    assert [pin for pin in pins if not re.fullmatch(r"[a-z0-9-]+==[\w.]+( ; [^/]+)?", pin)] == []
