"""Jobs, with their trials, events, leases and files."""
