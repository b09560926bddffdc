"""Types of command-line flags."""

import argparse


def positive(text: str) -> int:
  if not text.isdecimal() or int(text) < 1:
    raise argparse.ArgumentTypeError(f"needs a whole number of at least 1, but got {text!r}")
  return int(text)
