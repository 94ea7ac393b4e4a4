"""Skipping padding. Start with unpadded.py, which decides for each call what may be left out."""
