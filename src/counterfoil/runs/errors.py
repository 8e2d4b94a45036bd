"""The errors that end a job or a trial."""

from counterfoil.core.errors import CounterfoilError, stack_trace

WORKER_LOST = "WorkerLost"


class RunError(CounterfoilError):
    """A failure of a job or a trial. Event streams show only `error_type`; the status route also shows the message."""

    def __init__(self, error_type: str, message: str) -> None:
        super().__init__(message)
        self.error_type = error_type


class JobHandoff(Exception):
    """Raised when this worker is stopping or has lost the job to another. The job itself has not failed."""


def as_run_error(raised: Exception) -> RunError:
    match raised:
        case RunError():
            return raised
        case CounterfoilError():
            return RunError(raised.error_type or type(raised).__name__, str(raised))
        case OSError(strerror=str(reason)):
            return RunError("WorkerError", f"The worker's file system failed: {reason}.")
    return RunError("InternalError", f"Counterfoil failed on this job:\n{stack_trace(raised)}")
