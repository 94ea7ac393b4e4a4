"""Faster operators. Start with optimized.py, which races them and keeps those that are right."""
