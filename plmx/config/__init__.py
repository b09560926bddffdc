"""Settings: their defaults, how experiments and flags change them, and their checks."""
