"""Runs layers without Python: as programs in C++, or on a GPU as CUDA graphs.

recorder.py turns a module's own code into a program, and blocks.py is the operator that replays it.
"""
