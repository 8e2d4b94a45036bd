"""Turns the trials of an eval into a decision, with no server or database.

Start at `trial`, the value that everything else works on, then read `report`. See docs/reference/reports.md.
"""
