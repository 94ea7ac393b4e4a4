"""The runner: the stages of a request, hooks and failure isolation. It knows no servers."""
