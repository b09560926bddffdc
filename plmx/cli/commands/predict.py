"""Print a fine-tuned model's prediction for each example of a file, in order."""

import argparse
from typing import Any

from plmx.cli import task_flags

add_arguments = task_flags.add_arguments


def run(arguments: argparse.Namespace) -> Any:
  from plmx.inference.model import load
  from plmx.inference.predict import Predictor

  model = load(arguments.model, attention=arguments.attention)
  predictor = Predictor(model, arguments.task, task_flags.changes(arguments))
  return predictor.predict_file(arguments.data, task_flags.options(arguments))
