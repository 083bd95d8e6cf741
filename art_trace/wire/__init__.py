"""Bytes to records for each model API. Nothing here does I/O or keeps state between calls."""
