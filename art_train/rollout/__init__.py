"""Running the user's agent in worker processes, against the policy."""
