"""Keeps totals of usage and spend (`totals.py`), and answers reports and exports (`reports.py`)."""
