"""Finds a Python that Harbor can run on. Counterfoil's own may be too old.

`counterfoil runs setup`.
"""

import fcntl
import hashlib
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from counterfoil.config.runs import SandboxSettings
from counterfoil.core.errors import ConfigError
from counterfoil.runs.errors import RunError
from counterfoil.runs.harbor import paths
from counterfoil.runs.harbor.agents import AGENTS, find_agent_program, get_agent
from counterfoil.runs.harbor.job import OFFLINE
from counterfoil.runs.harbor.paths import HARBOR_VERSION, UNFINISHED, find_program
from counterfoil.runs.harbor.trial import Harbor

_VERSIONS = ("3.13", "3.12", "3.14")  # for which every pinned package has a wheel
_PROBE = f"import sys; '%d.%d' % sys.version_info[:2] in {_VERSIONS} and print(sys._base_executable)"


def find_python(env: Mapping[str, str]) -> Path | None:
    for candidate in _candidates(env):
        if answer := output_of([candidate, "-I", "-c", _PROBE], env):
            return Path(answer).resolve()
    return None


def _candidates(env: Mapping[str, str]) -> Iterator[Path]:
    yield Path(sys.executable)
    # A pyenv shim answers only for the version that is selected, so look beside it. That needs no HOME either.
    programs = [
        find_program(name, env) for name in (*(f"python{version}" for version in _VERSIONS), "python3", "pyenv")
    ]
    roots = [Path(env.get("PYENV_ROOT") or Path(env.get("HOME", "/"), ".pyenv")), Path(sys.base_prefix).parent.parent]
    for program in filter(None, programs):
        roots.append(program.resolve().parent.parent)
        if program.name != "pyenv" and program.parent.name != "shims":
            yield program
    for version in _VERSIONS:
        for root in dict.fromkeys(roots):
            yield from sorted(root.glob(f"versions/{version}*/bin/python3"), reverse=True)
    if (uv := find_program("uv", env)) and (found := output_of([uv, "python", "find", "--no-project", ">=3.12"], env)):
        yield Path(found)


def output_of(command: list[Path | str], env: Mapping[str, str]) -> str | None:
    """None if it fails."""
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=30, check=True).stdout.strip()
    return None


Say = Callable[[str], None]

_PINS = Path(__file__).with_name("requirements.txt")
_STAMP = "counterfoil-pins"
_UV = "uv==0.13.15"
_BUBBLEWRAP = "bubblewrap=0.11.1"


def install(env: Mapping[str, str], say: Say, settings: SandboxSettings | None = None) -> Path:
    """Gives Harbor's folder. Raises if trials still cannot run."""
    settings, folder = settings or SandboxSettings(), paths.harbor_dir(env)
    try:
        if not _is_current(folder):
            with _alone(folder, say):
                _install_harbor(folder, env, say)
        say(f"Harbor {HARBOR_VERSION} is in {folder}.")
        engine = _engine(settings, env, say)
    except OSError as error:
        raise ConfigError(f"Setup cannot use {error.filename or folder}: {error.strerror}.") from None
    say(f"Sandbox: {engine}.")
    for name in {**AGENTS, **settings.agents}:
        agent = get_agent(name, settings)
        if agent.command and not (agent.calls_from_harbor and engine == "docker"):
            try:
                say(f"Agent {name}: lent {find_agent_program(name, agent.command, settings, env)}.")
            except RunError:
                say(f"Agent {name}: missing. Install `{agent.command}`, or name it under [runs.sandbox.agents].")
    return folder


@contextmanager
def _alone(folder: Path, say: Say) -> Iterator[None]:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(f".{folder.name}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say("Waiting for another setup to finish...")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _pins() -> str:
    return hashlib.sha256(_PINS.read_bytes()).hexdigest()


def _is_current(folder: Path) -> bool:
    """One without our stamp is the operator's own."""
    stamp = folder / _STAMP
    return paths.has_harbor(folder) and (not stamp.exists() or stamp.read_text() == _pins())


def _install_harbor(folder: Path, env: Mapping[str, str], say: Say) -> None:
    stamp, mark = folder / _STAMP, folder / UNFINISHED
    if _is_current(folder):
        return
    if folder.exists() and any(folder.iterdir()) and not (stamp.exists() or mark.exists()):
        raise ConfigError(
            f"{folder} holds something other than Harbor {HARBOR_VERSION}, and is left as it is. "
            "Set COUNTERFOIL_HARBOR to a new folder, or to a virtual environment with that version."
        )
    python = find_python(env) or _fetch_python(env, say)
    say(f"Installing Harbor {HARBOR_VERSION} with {python} (about 400 MB)...")
    # A virtual environment cannot be moved into place, so a mark tells that it is not whole yet.
    folder.mkdir(exist_ok=True)
    mark.touch()
    for entry in set(folder.iterdir()) - {mark}:
        shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()
    _run([python, "-m", "venv", "--without-pip", folder], env)
    _install_packages(folder, env)
    # Compiling what trials import takes a fraction of the time that compiling everything would.
    _run([folder / "bin/python", "-I", paths.PLUGIN / "warm_up.py"], {"HOME": str(folder / "scratch"), **OFFLINE})
    shutil.rmtree(folder / "scratch")
    stamp.write_text(_pins())
    mark.unlink()


def _install_packages(folder: Path, env: Mapping[str, str]) -> None:
    scratch = folder / "scratch"
    scratch.mkdir()
    if not (uv := find_program("uv", env)):
        # Fetching uv first is several times faster than leaving it all to pip. It is told of pip's mirror, if any.
        pip: list[Path | str] = [sys.executable, "-m", "pip"]
        _run([*pip, "install", "--quiet", "--disable-pip-version-check", "--target", scratch, _UV], env)
        uv = scratch / "bin/uv"
        mirror = env.get("PIP_INDEX_URL") or output_of([*pip, "config", "get", "global.index-url"], env)
        env = {"UV_DEFAULT_INDEX": mirror, **env} if mirror else env
    options = ["--quiet", "--no-deps", "--system-certs", "--cache-dir", str(scratch / "cache")]
    _run([uv, "pip", "install", *options, "--python", folder / "bin/python", "--requirement", _PINS], env)


def _fetch_python(env: Mapping[str, str], say: Say) -> Path:
    if find_program("micromamba", env):
        return _from_conda_forge("python", "python=3.13", env, say) / "bin/python3.13"
    if uv := find_program("uv", env):
        say("Installing Python 3.13 with uv...")
        _run([uv, "python", "install", "3.13"], env)
    if python := find_python(env):
        return python
    raise ConfigError(
        "Harbor needs Python 3.12, 3.13 or 3.14, and none was found. "
        "Put one on the PATH, or install uv or micromamba, which can fetch one. Then run this again."
    )


def _engine(settings: SandboxSettings, env: Mapping[str, str], say: Say) -> str:
    try:
        return Harbor(settings, env).engine.name
    except RunError:
        is_chosen = settings.engine == "docker" or settings.bwrap or env.get("COUNTERFOIL_BWRAP")
        if is_chosen or sys.platform != "linux" or not find_program("micromamba", env):
            raise
    _from_conda_forge("bubblewrap", _BUBBLEWRAP, env, say)
    return Harbor(settings, env).engine.name


def _from_conda_forge(name: str, package: str, env: Mapping[str, str], say: Say) -> Path:
    prefix = paths.cache_dir(env) / name
    with _alone(prefix, say):
        if not (prefix / _STAMP).exists():
            say(f"Installing {package} from conda-forge...")
            shutil.rmtree(prefix, ignore_errors=True)
            options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
            _run(["micromamba", "create", *options, "--prefix", prefix, package], env)
            (prefix / _STAMP).write_text(package)
    return prefix


def _run(command: Sequence[Path | str], env: Mapping[str, str]) -> None:
    done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if done.returncode:
        said = "\n".join(done.stdout.decode(errors="replace").strip().splitlines()[-15:])
        raise ConfigError(f"{Path(command[0]).name} failed. Once the cause is put right, run this again.\n{said}")
