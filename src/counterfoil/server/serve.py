"""`counterfoil serve`: runs one node, or several worker processes that share a port."""

import gc
import logging
import multiprocessing
import os
import signal
import threading
import time
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from multiprocessing.context import ForkProcess

from counterfoil.config import load_config
from counterfoil.core.errors import ConfigError, CounterfoilError
from counterfoil.server.node import NodeOptions, run_node
from counterfoil.server.options import Options, Ports, check_config, open_ports
from counterfoil.server.process import FORCE_SIGNAL, STOP_SIGNALS, start_logging, tune_allocator
from counterfoil.store.database import is_shared

logger = logging.getLogger(__name__)
_SIGNALS = (*STOP_SIGNALS, signal.SIGHUP)
_RETRY_SECONDS = 1


def serve(options: Options) -> None:
    tune_allocator()  # before any thread starts
    start_logging(options.log_format, options.log_level)
    if options.workers > 1 and not is_shared(options.database_url):
        raise ConfigError("--workers: several workers can share only a PostgreSQL database. Pass its --database-url.")
    with open_ports(options) as ports:
        check_config(options, ports, options.config)
        if options.workers == 1:
            run_node(options, ports, NodeOptions())
        else:
            gc.freeze()  # or each worker would copy all memory at its first collection
            Supervisor(options, ports).run()


class Supervisor:
    """Forks the workers and replaces any that die. It has no threads or database connections, so forking is safe."""

    def __init__(self, options: Options, ports: Ports) -> None:
        self._options = options
        self._ports = ports
        self._workers: list[ForkProcess] = []
        self._is_stopping = False
        self._pipe_read, self._pipe_write = os.pipe()  # the pipe closes however this process ends
        self._greeted_read, self._greeted_write = os.pipe()  # readable once the banner is printed

    def run(self) -> None:
        for number in _SIGNALS:
            signal.signal(number, self._forward_signal)
        try:
            # The last worker makes the first key and prints the banner. The others wait for that before they serve.
            self._start(self._options.workers - 1)
            self._start(1, greets=True)
            os.write(self._greeted_write, b".")
            while not self._is_stopping:
                self._replace_dead_workers()
        finally:
            self._stop()
            for worker in self._workers:
                worker.join()

    def _start(self, count: int, *, greets: bool = False) -> None:
        for report in [self._fork(greets) for _ in range(count) if not self._is_stopping]:
            with report:
                try:
                    failure = report.recv()
                except EOFError:
                    failure = "A worker ended as it started."
            if failure and not self._is_stopping:
                raise CounterfoilError(failure)

    def _fork(self, greets: bool) -> Connection:
        report, theirs = multiprocessing.Pipe(duplex=False)
        worker = ForkProcess(target=self._run_worker, args=(theirs, greets))
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)  # or the worker could run this process's handler
        try:
            worker.start()
            self._workers.append(worker)
            if self._is_stopping:
                worker.terminate()
        finally:
            theirs.close()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        return report

    def _replace_dead_workers(self) -> None:
        """Start a new worker for each one that died. The other workers drain a dead one's journal."""
        wait([worker.sentinel for worker in self._workers], _RETRY_SECONDS)
        for worker in [worker for worker in self._workers if not (self._is_stopping or worker.is_alive())]:
            self._workers.remove(worker)
            logger.warning("Worker %d ended with status %d, and is replaced.", worker.pid, worker.exitcode)
        if missing := self._options.workers - len(self._workers):
            self._read_config_again()
            try:
                self._start(missing)
            except (CounterfoilError, OSError) as error:
                logger.error("A worker could not start: %s", error)
                time.sleep(_RETRY_SECONDS)

    def _read_config_again(self) -> None:
        """Reload the config, as the workers may have. Otherwise a new worker would pin the old settings for all."""
        options, file = self._options, self._options.config.file
        if file and file.is_file():
            try:
                config = load_config(file, options.config.upstream, options.env)
                check_config(options, self._ports, config)
                self._options = replace(options, config=config)
            except ConfigError as error:
                logger.warning("The new worker keeps earlier settings. %s", error)

    def _forward_signal(self, number: int, _: object) -> None:
        if number == signal.SIGHUP:
            self._signal_all(number)
        elif self._is_stopping:
            self._signal_all(FORCE_SIGNAL)
        else:
            self._stop()

    def _stop(self) -> None:
        if not self._is_stopping:
            self._is_stopping = True
            self._ports.close()
            self._signal_all(signal.SIGTERM)

    def _signal_all(self, number: int) -> None:
        for worker in self._workers:
            if worker.pid and worker.is_alive():
                with suppress(ProcessLookupError):  # the signal came just as this process was collecting it
                    os.kill(worker.pid, number)

    def _run_worker(self, report: Connection, greets: bool) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGHUP, lambda *_: None)  # it is too early to reload
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        os.close(self._pipe_write)
        threading.Thread(target=self._stop_with_the_supervisor, name="lifeline", daemon=True).start()
        try:
            node = NodeOptions(greets, lambda: report.send(None), lambda: bool(wait([self._greeted_read], 0)))
            run_node(self._options, self._ports, node)
        except CounterfoilError as error:
            report.send(str(error))
            raise SystemExit(1) from None

    def _stop_with_the_supervisor(self) -> None:
        os.read(self._pipe_read, 1)
        os.kill(os.getpid(), signal.SIGTERM)
