"""The HTTP server that agents talk to in place of a provider."""
