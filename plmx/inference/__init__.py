"""Uses a trained model: `plmx.load`."""
