"""Web search for providers that have none."""
