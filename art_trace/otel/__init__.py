"""OpenTelemetry: spans out for what we record, and OTLP in for what others instrument."""
