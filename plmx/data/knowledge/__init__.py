"""Knowledge graphs, entity vectors, and the ways from a mention in a text to its vector."""
