"""Speed, measured beside a peer. Run each from the root: python -m benchmarks.NAME --help."""
