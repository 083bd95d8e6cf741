"""Records an agent's model calls from inside its own process."""
