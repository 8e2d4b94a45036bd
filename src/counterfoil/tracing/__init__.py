"""Spans and metrics for other systems to collect."""
