"""Declarations and config: names, dtypes, dims and options. It knows no tensors."""
