"""Prices, and the cost of a usage under them. No I/O."""
