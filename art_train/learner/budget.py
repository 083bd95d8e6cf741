"""What a token's activations cost, and how many an update holds unless it is told."""

from __future__ import annotations

from art_train.model.network import Network

_NUMBERS_PER_UNIT = 48
"""Kept for the backward pass, for each token, layer and unit of hidden size; a generous bound."""
_DEFAULT_BYTES = 10 * 2**30
_LEAST, _MOST = 1024, 8192


def bytes_per_token(network: Network) -> int:
    units: int = network.config.num_hidden_layers * network.config.hidden_size
    return units * _NUMBERS_PER_UNIT * network.dtype.itemsize


def default_token_budget(network: Network) -> int:
    """It depends on the model alone, so that a run computes the same on any machine."""
    fitting = _DEFAULT_BYTES // bytes_per_token(network) // _LEAST * _LEAST
    return min(max(fitting, _LEAST), _MOST)
