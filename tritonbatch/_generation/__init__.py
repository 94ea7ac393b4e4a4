"""Text generation with unmodified Hugging Face networks, as a second store for `_stepping`.

prompts.py makes a job of each row, store.py plans each step, and network.py computes it.
"""
