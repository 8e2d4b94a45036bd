"""Recording one command's calls, and answering them again. docs/record-and-replay.md describes it."""
