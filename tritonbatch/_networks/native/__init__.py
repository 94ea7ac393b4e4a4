"""Runs layers in C++. recorder.py turns a module's own code into a program, and blocks.py uses
it."""
