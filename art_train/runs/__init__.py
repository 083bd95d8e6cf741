"""What every training run has, online or replayed: a folder, checkpoints and a record of steps."""
