"""Training on stored trajectories, without running the agent."""
