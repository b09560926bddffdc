"""From raw sources to a prepared corpus."""
