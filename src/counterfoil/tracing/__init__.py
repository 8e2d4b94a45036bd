"""Exports OpenTelemetry spans and Prometheus metrics. Start at `sink`, which passes each call to both."""
