"""One file of a prepared TensorFlow Datasets folder."""

from collections.abc import Iterator

from plmx.data.tfds import Dataset, read_payloads
from plmx.data_pipelines import fields
from plmx.data_pipelines.blocks import Block, Source
from plmx.data_pipelines.documents import Record, bad_record


def _records(source: Source, dataset: Dataset, count: int, text_column: str) -> Iterator[Record]:
  for number, payload in enumerate(read_payloads(source.path, count), start=1):
    place = f"{source.path}, record {number}"
    try:
      record = dataset.decode(payload, (text_column, "id", "title"))
    except ValueError as error:
      yield bad_record(place, f"{error}. Prepare the data set again")
    else:
      yield fields.from_row(place, record, text_column)


def read(source: Source, dataset: Dataset, count: int, text_column: str) -> Iterator[Block]:
  if text_column not in dataset.features:
    raise fields.missing_column(dataset.folder, text_column, list(dataset.features))
  return fields.as_blocks(_records(source, dataset, count, text_column))
