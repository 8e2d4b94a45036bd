"""Enforces spending caps and rate limits. Start with `budgets.py`. All amounts of money are in picodollars."""
