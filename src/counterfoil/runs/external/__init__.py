"""Jobs that a user's own Harbor runs, and that the plug-in or `counterfoil runs import` reports. Start at `jobs.py`."""
