"""Turns an application's model calls into audit records. Start at `client`, then `call`."""
