"""Turns token usage into cost, with no I/O. Start with `Pricer` in pricer.py."""
