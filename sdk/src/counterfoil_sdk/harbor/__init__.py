"""The plug-in for `harbor run --plugin counterfoil`. Only Harbor imports its modules. Start at `plugin.py`."""
