import gc

# Tracing makes many objects, and few of them in cycles. Here it holds for child processes too.
gc.set_threshold(100_000, 20, 100)
