"""XLNet's rows: contiguous text, with targets and an order to predict them in."""
