"""A real Docker engine for the tests alone, in a network namespace that has no way out."""

import ctypes
import json
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tests.support.jail import installed
from tests.support.programs import missing
from tests.support.provider import Provider

# The stand-in has Debian's Python, bash and tmux, and no package manager.
IMAGE = "python:3.13-slim-bookworm"
# An address of the namespace. Containers reach it as they would a server elsewhere, but cannot reach 127.0.0.1.
HOST = "192.0.2.1"

CLONE_NEWNET = 0x40000000
START = f"""
mount -t tmpfs tmpfs /run && ip link set lo up && ip address add {HOST}/32 dev lo || exit
containerd --config containerd.toml &
until [ -S /run/containerd/containerd.sock ]; do kill -0 $! || exit; sleep 0.05; done
dockerd --config-file daemon.json &
read line
kill $! && wait $!
"""


class Engine:
    """Give `env` to whatever should use this engine. Leaving the `with` block ends all that the engine started."""

    def __enter__(self):
        if os.geteuid():
            missing("a Docker engine runs only as root")
        tools, compose = installed("docker/installed").parent, installed("compose/bin/docker-compose")
        self.image_archive = installed("docker-image/root.tar")
        with ExitStack() as stack:
            # A socket's path must be short.
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="docker-")))
            (self.folder / "client/cli-plugins").mkdir(parents=True)
            (self.folder / "client/cli-plugins/docker-compose").symlink_to(compose)
            self.env = {
                "PATH": f"{tools}/usr/bin:/usr/sbin:/usr/bin:/sbin:/bin",
                "DOCKER_HOST": f"unix://{self.folder}/docker.sock",
                "DOCKER_CONFIG": str(self.folder / "client"),
            }
            self._start(tools, stack)
            self.docker("import", "--change", 'CMD ["bash"]', self.image_archive, IMAGE)
            with self.inside():
                self.provider = stack.enter_context(Provider())
            stack.callback(self._close_provider)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    @contextmanager
    def inside(self):
        """Moves this thread into the namespace. Its new sockets, threads and processes are then in there too."""
        with (
            Path("/proc/thread-self/ns/net").open() as outer,
            Path(f"/proc/{self._process.pid}/ns/net").open() as inner,
        ):
            _enter(inner)
            try:
                yield self
            finally:
                _enter(outer)

    def docker(self, *arguments, check=True):
        """Runs the `docker` command, and returns what it printed."""
        result = self._run(*arguments)
        assert not (check and result.returncode), result.stdout + result.stderr
        return result.stdout.strip()

    def _run(self, *arguments):
        command = [shutil.which("docker", path=self.env["PATH"]), *arguments]
        return subprocess.run(command, env=self.env, capture_output=True, text=True, timeout=600)

    def _start(self, tools, stack):
        settings = {
            "hosts": [self.env["DOCKER_HOST"]],
            "data-root": "/run/docker-data",  # in memory, which is quicker and leaves nothing to remove
            "deprecated-key-path": str(self.folder / "key.json"),
            "containerd": "/run/containerd/containerd.sock",
            "dns": ["192.0.2.53"],  # nothing listens there, so the machine's own resolver is never asked
            "shutdown-timeout": 1,
        }
        (self.folder / "daemon.json").write_text(json.dumps(settings))
        (self.folder / "containerd.toml").write_text(
            'version = 2\nroot = "/run/containerd-data"\n'
            'disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]\n'
        )
        libraries = [*tools.glob("usr/lib/*-linux-gnu"), *tools.glob("lib/*-linux-gnu")]
        env = {
            "PATH": f"{tools}/programs:{tools}/usr/sbin:{self.env['PATH']}",
            "LD_LIBRARY_PATH": ":".join(map(str, libraries)),
            "XTABLES_LIBDIR": str(libraries[0] / "xtables"),
            "GOGC": "400",  # the engine starts a copy of itself for each file that it copies
        }
        # With a PID namespace of its own, nothing outlives the shell, and the shell ends when its input closes.
        command = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", START]
        log = self.folder / "engine.log"
        with log.open("w") as output:
            self._process = subprocess.Popen(
                command, cwd=self.folder, env=env, stdin=subprocess.PIPE, stdout=output, stderr=output
            )
        stack.callback(self._stop)
        deadline = time.monotonic() + 90
        while not (self.folder / "docker.sock").exists() or self._run("version").returncode:
            if self._process.poll() is not None or "failed to start" in log.read_text() or time.monotonic() > deadline:
                missing(f"a Docker engine does not start here: {log.read_text()[-2000:]}")
            time.sleep(0.1)

    def _close_provider(self):
        with self.inside():
            self.provider.__exit__()

    def _stop(self):
        self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(30)
        self._process.kill()
        self._process.wait()


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")
