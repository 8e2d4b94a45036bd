"""Installs other people's programs on first use, each in a folder of its own."""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from bench.errors import NotInstalledError

ROOT = Path(__file__).parents[1]
TOOLS = (ROOT / ".tools").resolve()  # Checkouts may share it through a link.
PINS = ROOT / "bench" / "pins"
CONDA_NGINX = "nginx=1.31.1"


@dataclass(frozen=True)
class PythonTool:
    """A program that pip installs. Its file in bench/pins holds its version and those of its dependencies."""

    name: str

    @property
    def pins(self) -> Path:
        return PINS / f"{self.name}.txt"

    @property
    def version(self) -> str:
        return dict(pin.split("==") for pin in self.pins.read_text().split())[self.name]

    def command(self) -> str:
        """The path of the program, which is installed first if need be."""
        folder = TOOLS / f"{self.name}-{self.version}"
        # Without bytecode, a peer's start time and memory would include compiling it.
        pip_install = [f"{folder}/bin/pip", "install", "--disable-pip-version-check", "--compile"]
        steps = [
            [sys.executable, "-m", "venv", str(folder)],
            # The pins leave out litellm-enterprise, which is not open source and which the benchmark does not use.
            [*pip_install, "--no-deps", "--requirement", str(self.pins)],
        ]
        # One build of Python is faster than another, so a peer is installed again whenever ours changes.
        install(folder, f"{sys.version}\n{self.pins.read_text()}", steps)
        return str(folder / "bin" / self.name)


LITELLM = PythonTool("litellm")
SMG = PythonTool("smg")
PY_SPY = PythonTool("py-spy")


def nginx_command() -> str:
    """The machine's nginx, or else conda-forge's."""
    # Debian leaves /usr/sbin off an ordinary user's PATH.
    if program := shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin"):
        return program
    if not shutil.which("micromamba"):
        raise NotInstalledError("found neither nginx nor micromamba to install it with")
    folder = TOOLS / "nginx"
    create = ["micromamba", "create", "--yes", "--prefix", str(folder)]
    install(folder, CONDA_NGINX, [[*create, "--override-channels", "--channel", "conda-forge", CONDA_NGINX]])
    return str(folder / "sbin" / "nginx")


def install(folder: Path, pins: str, steps: list[list[str]]) -> None:
    """Runs the steps that make `folder`, unless it already holds these pins."""
    stamp = folder / "installed"
    wanted = f"{folder}\n{pins}"  # An environment has its path written into it, so a moved one is made afresh.
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing {folder.name} into {folder.parent.name} (once)...", file=sys.stderr)
    folder.parent.mkdir(exist_ok=True)
    if folder.exists():
        shutil.rmtree(folder)
    log = folder.with_name(f"{folder.name}.log")
    with log.open("wb") as output:
        for step in steps:
            # Installers keep our environment, which tells them where their packages come from.
            if subprocess.run(step, stdin=subprocess.DEVNULL, stdout=output, stderr=output).returncode != 0:
                raise NotInstalledError(f"installation failed; see {folder.parent.name}/{log.name}")
    stamp.write_text(wanted)
    log.unlink()
