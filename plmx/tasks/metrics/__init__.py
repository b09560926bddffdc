"""The metrics of the fine-tuning kinds, each over a whole set and as a fraction."""
