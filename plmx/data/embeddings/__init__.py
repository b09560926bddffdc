"""The texts that sentence embeddings are trained on, and the sets that score them."""
