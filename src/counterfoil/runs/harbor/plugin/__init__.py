"""Runs in Harbor's Python, in a sandbox or in a container, as `counterfoil_plugin`. Imports nothing of Counterfoil."""
