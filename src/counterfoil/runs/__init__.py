"""Agent runs: the queue, the phases of a job, Harbor and the sandbox."""
