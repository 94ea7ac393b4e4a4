"""The host for Triton's Python backend."""
