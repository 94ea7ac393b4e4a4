"""The `tritonbatch` command."""
