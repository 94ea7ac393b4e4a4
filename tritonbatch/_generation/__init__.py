"""Text generation with unmodified Hugging Face networks, as a second store for `_state`.

prompts.py makes a job of each row, store.py holds its keys and values, and runner.py computes the
steps that the step policy chooses.
"""
