"""The commands that take a trained model."""

import functools
import math
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path
from typing import Any

from plmx import files, log
from plmx.cli import common
from plmx.config.flags import boolean, positive
from plmx.config.keys.finetuning import FORMATS
from plmx.config.keys.promcse import POOLINGS
from plmx.config.keys.text import OWN_CODE
from plmx.errors import Error

# Settings that a model saves, and that a flag named after the last word may change.
_SAVED_SETTINGS = {
  "data.seq_len": int,
  "data.window_step": int,
  "data.window_overlap": int,
  "data.units": str,
  "task.null_label": str,
  "task.null_threshold": float,
  "task.max_answer_tokens": int,
  "task.answer_rules": str,
}


def _add_model_flags(parser: ArgumentParser) -> None:
  parser.add_argument(
    "model", metavar="MODEL", help="a run folder, an export, or a Hugging Face folder or id"
  )
  own = parser.add_argument_group("for a model that was trained with code of your own")
  for name in OWN_CODE:
    own.add_argument(f"--{name}", metavar="MODULE:NAME", help=f"what model.{name} was")


def _own_code(arguments: Namespace) -> dict[str, Any]:
  return {name: getattr(arguments, name) for name in OWN_CODE}


def _add_file_flags(parser: ArgumentParser) -> None:
  common.add_encoding_argument(parser)
  reading = parser.add_argument_group("the file (default: worked out from it)")
  reading.add_argument("--format", choices=FORMATS)
  reading.add_argument("--header", type=boolean, metavar="true|false")
  reading.add_argument("--text_columns", metavar="A[,B]", help="by name, or by number from 1")


def add_predict_flags(parser: ArgumentParser) -> None:
  _add_model_flags(parser)
  parser.add_argument(
    "--data", required=True, metavar="FILE", help="or tfds://NAME@SPLIT, or - for standard input"
  )
  parser.add_argument("--task", metavar="KIND", help="default: the model's own")
  parser.add_argument("--label_column", metavar="C", help="default: worked out from the file")
  _add_file_flags(parser)
  saved = parser.add_argument_group("settings of docs/config.md (default: the model's own)")
  for key, kind in _SAVED_SETTINGS.items():
    saved.add_argument(f"--{key.partition('.')[2]}", dest=key, type=kind, metavar="X", help=key)


def _file_options(arguments: Namespace) -> Any:
  from plmx.data.tables.records import Options

  return Options(
    format=arguments.format,
    encoding=arguments.encoding,
    header=arguments.header,
    text_columns=arguments.text_columns and arguments.text_columns.split(","),
    label_column=getattr(arguments, "label_column", None),
  )


def _changed_settings(arguments: Namespace) -> dict[str, Any]:
  return {k: v for k, v in vars(arguments).items() if k in _SAVED_SETTINGS and v is not None}


def run_predict(arguments: Namespace) -> Any:
  """Print a model's prediction for each example of a file, in order."""
  from plmx.inference.fill import fill_file
  from plmx.inference.model import load
  from plmx.inference.predict import Predictor, refuse_unused

  model = load(arguments.model, **_own_code(arguments))
  changes = _changed_settings(arguments)
  if arguments.task == "masked_lm":
    refuse_unused(changes, [], "masked_lm")
    return fill_file(model, arguments.data, _file_options(arguments))
  predictor = Predictor(model, arguments.task, changes)
  return predictor.predict_file(arguments.data, _file_options(arguments))


def add_evaluate_flags(parser: ArgumentParser) -> None:
  add_predict_flags(parser)
  parser.add_argument(
    "--report", metavar="X.html", help="also write a page with the scores and the worst mistakes"
  )
  embeddings = parser.add_argument_group("for the tasks sts and retrieval, which score embeddings")
  embeddings.add_argument("--pooling", choices=POOLINGS, help="default: the model's, or else mean")
  embeddings.add_argument("--captions", metavar="FILE", help="COCO's captions, if --data is CxC")
  embeddings.add_argument("--rerank", metavar="MODEL", help="a cross-encoder for a search's hits")
  embeddings.add_argument(
    "--rerank_top", type=positive, default=100, metavar="K", help="how many (default: 100)"
  )


def run_evaluate(arguments: Namespace) -> Any:
  """Score a model on a labelled file, or a language model on any text."""
  from plmx.inference import evaluate
  from plmx.inference.model import load

  request = evaluate.Request(
    source=arguments.model,
    load=functools.cache(lambda: load(arguments.model, **_own_code(arguments))),
    data=arguments.data,
    options=_file_options(arguments),
    changes=_changed_settings(arguments),
    pooling=arguments.pooling,
    captions=arguments.captions,
    report=arguments.report,
    rerank=arguments.rerank,
    rerank_top=arguments.rerank_top,
  )
  return evaluate.evaluate(arguments.task, request)


def add_embed_flags(parser: ArgumentParser) -> None:
  _add_model_flags(parser)
  parser.add_argument(
    "--data",
    required=True,
    metavar="FILE",
    help="a text a line, a table, a prepared corpus, or - for standard input",
  )
  _add_file_flags(parser)
  parser.add_argument("--output", required=True, metavar="X.npy", help="a new file")
  parser.add_argument("--pooling", choices=POOLINGS, help="default: the model's own, or else mean")
  parser.add_argument(
    "--normalize",
    action=BooleanOptionalAction,
    help="scale each vector to length 1 (default: the model's own choice)",
  )
  parser.add_argument(
    "--prompt_name",
    metavar="NAME",
    help="which of the model's prompts goes before each text, such as query (default: its own)",
  )


def run_embed(arguments: Namespace) -> Any:
  """Write a vector for each line, record or document, as a NumPy array."""
  from plmx.inference.embed_file import embed_file

  data, output = arguments.data, Path(arguments.output)
  how = arguments.pooling, arguments.normalize, _own_code(arguments), arguments.prompt_name
  return embed_file(arguments.model, data, output, *how, _file_options(arguments))


def add_mine_flags(parser: ArgumentParser) -> None:
  _add_model_flags(parser)
  parser.add_argument(
    "--data", required=True, metavar="PAIRS", help="queries with their positives, or a BEIR folder"
  )
  _add_file_flags(parser)
  parser.add_argument("--output", required=True, metavar="X.jsonl", help="a new file")
  parser.add_argument("--corpus", metavar="FILE", help="where to look (default: in --data)")
  parser.add_argument(
    "--negatives", type=positive, default=4, metavar="N", help="for each query (default: 4)"
  )
  parser.add_argument(
    "--margin",
    type=float,
    default=0.05,
    help="a negative scores at least this share lower than the positive (default: 0.05)",
  )
  parser.add_argument("--teacher", metavar="MODEL", help="a cross-encoder, whose scores are added")


def run_mine(arguments: Namespace) -> Any:
  """Find hard negatives for each query, and write a file to train on."""
  from plmx.inference.mine import mine
  from plmx.inference.model import load
  from plmx.inference.search import CrossEncoder

  if not math.isfinite(arguments.margin):
    raise Error(f"--margin is {arguments.margin}. Give a share, such as 0.05.")
  return mine(
    load(arguments.model, **_own_code(arguments)),
    arguments.data,
    Path(arguments.output),
    corpus=arguments.corpus,
    options=_file_options(arguments),
    count=arguments.negatives,
    margin=arguments.margin,
    teacher=CrossEncoder(load(arguments.teacher)) if arguments.teacher else None,
  )


def add_export_flags(parser: ArgumentParser) -> None:
  _add_model_flags(parser)
  parser.add_argument(
    "--format",
    required=True,
    choices=("hf", "orbax", "onnx", "vectors"),
    help="`vectors` is the entity table of a TransE run or an ERNIE model",
  )
  parser.add_argument("--output", required=True, metavar="DIR", help="a new or empty folder")
  parser.add_argument(
    "--max_length",
    type=positive,
    metavar="N",
    help="the longest input to export for (default: the model's limit, or 512 if it has none)",
  )
  parser.add_argument("--int8", action="store_true", help="for onnx: 8-bit weights and products")
  parser.add_argument(
    "--data", metavar="FILE", help="to score what --int8 changes (default: the run's dev file)"
  )
  common.add_encoding_argument(parser)


def run_export(arguments: Namespace) -> Any:
  """Write a model for use without plmx, reload it, and print how far it is from the source."""
  files.require_empty(Path(arguments.output))
  if arguments.int8 and arguments.format != "onnx":
    raise Error("--int8 is only for --format onnx. Leave it out, or choose that format.")
  if arguments.data and not arguments.int8:
    raise Error("--data scores what --int8 changes. Add --int8, or leave it out.")

  from plmx.checkpoints.graph_run import export_vectors
  from plmx.interop.export import FORMATS, export
  from plmx.interop.sources import log_loaded, open_to_run

  if arguments.format == "vectors":
    return export_vectors(arguments.model, arguments.output)
  model = log_loaded(open_to_run(arguments.model, **_own_code(arguments)))
  comparison = _int8_comparison(model, arguments) if arguments.int8 else None
  result = export(model, arguments.format, arguments.output, arguments.max_length, arguments.int8)
  if comparison:
    result["scores"] = comparison.with_graph(FORMATS["onnx"].reload(model, Path(arguments.output)))
  return result


def _int8_comparison(model: Any, arguments: Namespace) -> Any:
  from plmx.inference import int8

  if data := arguments.data or int8.own_dev_file(model):
    return int8.Comparison(model, data, arguments.encoding)
  log.warn("int8 changes a model's scores. To see by how much, add --data with a labelled file.")
  return None
