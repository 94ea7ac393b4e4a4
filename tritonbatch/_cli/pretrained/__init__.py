"""`new --from`: reads a Hugging Face model's files, and fills in the template for its kind."""
