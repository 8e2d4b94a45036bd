"""Reads, exports and erases the log. Start at `service`, which runs a `query` and returns `rows`."""
