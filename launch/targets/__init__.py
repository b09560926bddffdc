"""Each module has `add_arguments`, and `start`, `status`, `logs` and `stop`, giving Orders."""
