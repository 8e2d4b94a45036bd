"""Installs Harbor, a Python that can run it, and a sandbox, for `counterfoil runs setup`."""

import fcntl
import hashlib
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from counterfoil.config.runs import SandboxSettings
from counterfoil.core.errors import ConfigError
from counterfoil.runs.errors import RunError
from counterfoil.runs.harbor import host
from counterfoil.runs.harbor.host import HARBOR_VERSION, UNFINISHED, command_output, find_program
from counterfoil.runs.harbor.job import AGENTS, OFFLINE, find_agent_program, get_agent
from counterfoil.runs.harbor.trial import Harbor

_VERSIONS = ("3.13", "3.12", "3.14")  # for which every pinned package has a wheel
_PROBE = f"import sys; '%d.%d' % sys.version_info[:2] in {_VERSIONS} and print(sys._base_executable)"
Report = Callable[[str], None]
_PINS = Path(__file__).with_name("requirements.txt")
_STAMP = "counterfoil-pins"
_UV = "uv==0.13.15"
_BUBBLEWRAP = "bubblewrap=0.11.1"


def install(env: Mapping[str, str], report: Report, settings: SandboxSettings | None = None) -> Path:
    """Install whatever is missing and return Harbor's directory. Raise if trials still cannot run."""
    settings, directory = settings or SandboxSettings(), host.harbor_dir(env)
    try:
        if not _is_current(directory):
            with _locked(directory, report):
                _install_harbor(directory, env, report)
        report(f"Harbor {HARBOR_VERSION} is in {directory}.")
        engine = _engine(settings, env, report)
    except OSError as error:
        raise ConfigError(f"Setup cannot use {error.filename or directory}: {error.strerror}.") from None
    report(f"Sandbox: {engine}.")
    for name in {**AGENTS, **settings.agents}:
        agent = get_agent(name, settings)
        if agent.command and not (agent.calls_from_harbor and engine == "docker"):
            try:
                report(f"Agent {name}: found at {find_agent_program(name, agent.command, settings, env)}.")
            except RunError:
                report(f"Agent {name}: missing. Install `{agent.command}`, or name it under [runs.sandbox.agents].")
    return directory


@contextmanager
def _locked(directory: Path, report: Report) -> Iterator[None]:
    directory.parent.mkdir(parents=True, exist_ok=True)
    with directory.with_name(f".{directory.name}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            report("Waiting for another setup to finish...")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _pins_digest() -> str:
    return hashlib.sha256(_PINS.read_bytes()).hexdigest()


def _is_current(directory: Path) -> bool:
    """Return whether Harbor is up to date. An installation without our stamp is the operator's, and is accepted."""
    stamp = directory / _STAMP
    return host.has_harbor(directory) and (not stamp.exists() or stamp.read_text() == _pins_digest())


def _install_harbor(directory: Path, env: Mapping[str, str], report: Report) -> None:
    stamp, marker = directory / _STAMP, directory / UNFINISHED
    if _is_current(directory):
        return
    if directory.exists() and any(directory.iterdir()) and not (stamp.exists() or marker.exists()):
        raise ConfigError(
            f"{directory} holds something other than Harbor {HARBOR_VERSION}, and is left as it is. "
            "Set COUNTERFOIL_HARBOR to a new directory, or to a virtual environment with that version."
        )
    python = find_python(env) or _fetch_python(env, report)
    report(f"Installing Harbor {HARBOR_VERSION} with {python} (about 400 MB)...")
    # A virtual environment cannot be moved into place, so a marker file shows that it is incomplete.
    directory.mkdir(exist_ok=True)
    marker.touch()
    for entry in set(directory.iterdir()) - {marker}:
        shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()
    _run([python, "-m", "venv", "--without-pip", directory], env)
    _install_packages(directory, python, env)
    # Compiling what trials import takes a fraction of the time that compiling everything would.
    _run([directory / "bin/python", "-I", host.PLUGIN / "warm_up.py"], {"HOME": str(directory / "scratch"), **OFFLINE})
    shutil.rmtree(directory / "scratch")
    stamp.write_text(_pins_digest())
    marker.unlink()


def _install_packages(directory: Path, python: Path, env: Mapping[str, str]) -> None:
    scratch = directory / "scratch"
    scratch.mkdir()
    if not (uv := find_program("uv", env)):
        # Fetching uv first is several times faster than leaving it all to pip. It uses pip's mirror, if any.
        pip = _find_pip(python, scratch, env)
        _run([*pip, "install", "--quiet", "--disable-pip-version-check", "--target", scratch, _UV], env)
        uv = scratch / "bin/uv"
        mirror = env.get("PIP_INDEX_URL") or command_output([*pip, "config", "get", "global.index-url"], env)
        env = {"UV_DEFAULT_INDEX": mirror, **env} if mirror else env
    options = ["--quiet", "--no-deps", "--system-certs", "--cache-dir", str(scratch / "cache")]
    _run([uv, "pip", "install", *options, "--python", directory / "bin/python", "--requirement", _PINS], env)


def _find_pip(python: Path, scratch: Path, env: Mapping[str, str]) -> list[Path | str]:
    """Return a command that runs pip. An environment that uv or pipx made has none, so one may be made in `scratch`."""
    for candidate in (sys.executable, python):
        if command_output([candidate, "-m", "pip", "--version"], env):
            return [candidate, "-m", "pip"]
    for candidate in (python, sys.executable):
        if command_output([candidate, "-m", "ensurepip", "--version"], env):
            _run([candidate, "-m", "venv", scratch / "pip"], env)
            return [scratch / "pip/bin/python", "-m", "pip"]
    raise ConfigError(
        "Installing Harbor needs uv or pip, and neither was found. "
        "Put uv on the PATH, or install pip (`apt install python3-pip`, or the like). Then run this again."
    )


def find_python(env: Mapping[str, str]) -> Path | None:
    """Return a Python that Harbor can run on, or None. Counterfoil's own may be too old."""
    for candidate in _candidates(env):
        if path := command_output([candidate, "-I", "-c", _PROBE], env):
            return Path(path).resolve()
    return None


def _candidates(env: Mapping[str, str]) -> Iterator[Path]:
    yield Path(sys.executable)
    # A pyenv shim answers only for the version that is selected, so look beside it. That needs no HOME either.
    names = [*(f"python{version}" for version in _VERSIONS), "python3", "pyenv"]
    programs = [find_program(name, env) for name in names]
    roots = [Path(env.get("PYENV_ROOT") or Path(env.get("HOME", "/"), ".pyenv")), Path(sys.base_prefix).parent.parent]
    for program in filter(None, programs):
        roots.append(program.resolve().parent.parent)
        if program.name != "pyenv" and program.parent.name != "shims":
            yield program
    for version in _VERSIONS:
        for root in dict.fromkeys(roots):
            yield from sorted(root.glob(f"versions/{version}*/bin/python3"), reverse=True)
    uv = find_program("uv", env)
    if uv and (found := command_output([uv, "python", "find", "--no-project", ">=3.12"], env)):
        yield Path(found)


def _fetch_python(env: Mapping[str, str], report: Report) -> Path:
    if find_program("micromamba", env):
        return _from_conda_forge("python", "python=3.13", env, report) / "bin/python3.13"
    if uv := find_program("uv", env):
        report("Installing Python 3.13 with uv...")
        _run([uv, "python", "install", "3.13"], env)
    if python := find_python(env):
        return python
    raise ConfigError(
        "Harbor needs Python 3.12, 3.13 or 3.14, and none was found. "
        "Put one on the PATH, or install uv or micromamba, which can fetch one. Then run this again."
    )


def _engine(settings: SandboxSettings, env: Mapping[str, str], report: Report) -> str:
    try:
        return Harbor(settings, env).engine.name
    except RunError:
        is_chosen = settings.engine == "docker" or settings.bwrap or env.get("COUNTERFOIL_BWRAP")
        if is_chosen or sys.platform != "linux" or not find_program("micromamba", env):
            raise
    _from_conda_forge("bubblewrap", _BUBBLEWRAP, env, report)
    return Harbor(settings, env).engine.name


def _from_conda_forge(name: str, package: str, env: Mapping[str, str], report: Report) -> Path:
    prefix = host.cache_dir(env) / name
    with _locked(prefix, report):
        if not (prefix / _STAMP).exists():
            report(f"Installing {package} from conda-forge...")
            shutil.rmtree(prefix, ignore_errors=True)
            options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
            _run(["micromamba", "create", *options, "--prefix", prefix, package], env)
            (prefix / _STAMP).write_text(package)
    return prefix


def _run(command: Sequence[Path | str], env: Mapping[str, str]) -> None:
    done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if done.returncode:
        output = "\n".join(done.stdout.decode(errors="replace").strip().splitlines()[-15:])
        raise ConfigError(f"{Path(command[0]).name} failed. Fix the cause, then run this again.\n{output}")
