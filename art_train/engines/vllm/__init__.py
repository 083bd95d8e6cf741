"""vLLM as a child process on the learner's GPU, or as a server that is already running."""
