"""The embedded engine, which samples from the learner's own weights."""
