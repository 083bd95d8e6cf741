"""From sampled replies and their advantages to new adapter weights."""
