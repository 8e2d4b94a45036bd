"""Records one command's calls and replays them. Start with `upstream.py` and docs/how-to/record-and-replay.md."""
