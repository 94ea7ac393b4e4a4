"""Wrappers for the user's network, which change how it runs and leave its answers alone."""
