"""Why a job or a trial failed."""

from counterfoil.errors import CounterfoilError


class RunError(CounterfoilError):
    """Watchers are told the type. The message is for the status route alone."""

    def __init__(self, error_type: str, message: str) -> None:
        super().__init__(message)
        self.error_type = error_type
