"""The engine: takes requests from a host, and gives it exactly one final reply for each.

Start with records.py, engine.py and scheduler.py. docs/code.md follows a request through the files.
"""
