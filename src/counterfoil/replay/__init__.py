"""Recording one command's calls, and answering them again. docs/how-to/record-and-replay.md describes it."""
