"""Measures what a call costs in Counterfoil and in other gateways."""
