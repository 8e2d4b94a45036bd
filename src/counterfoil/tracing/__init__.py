"""Exports OpenTelemetry spans and Prometheus metrics. Start at `tracer`, which passes each call to both."""
