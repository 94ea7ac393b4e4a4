"""Hosts: each adapts one server's requests and responses to the runner."""
