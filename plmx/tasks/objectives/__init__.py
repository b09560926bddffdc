"""How pretraining predicts tokens. Each module is one value of `task.objective`."""
