"""The services that manage an installation, shared by the API, console and CLI. Start at `owners` and `keys`."""
