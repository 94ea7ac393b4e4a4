"""Runs a transformers pipeline's own code around a batched call of its network."""
