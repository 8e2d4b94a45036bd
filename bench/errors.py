"""The ways that a run fails."""


class BenchError(Exception):
    """Something went wrong that would make the figures meaningless."""


class NotInstalledError(BenchError):
    """A program is missing and could not be installed. If it is a peer, the run goes on without it."""
