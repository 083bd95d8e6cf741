"""From finished rollouts to rewards, advantages and the reasons for what is left out."""
