"""Runs as the console shows them: which there are, what each turn added, and where two part."""
