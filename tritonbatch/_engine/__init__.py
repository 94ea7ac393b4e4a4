"""The engine: takes requests from a host, and gives it exactly one final response for each.

Start with records.py and loop.py. docs/code.md follows one request through the files.
"""
