"""Parquet with a text column, and optionally the other fields of a document."""

from collections.abc import Iterator

from plmx.data.text_files import DamagedFile
from plmx.data_pipelines import fields
from plmx.data_pipelines.blocks import Block, Source
from plmx.data_pipelines.documents import Record


def _records(source: Source, text_column: str) -> Iterator[Record]:
  import pyarrow.parquet

  number, size = 0, source.path.stat().st_size
  try:
    with pyarrow.parquet.ParquetFile(source.path, buffer_size=1 << 20, pre_buffer=False) as file:
      if text_column not in (names := file.schema_arrow.names):
        raise fields.missing_column(source.path, text_column, names)
      columns = [name for name in names if name in (text_column, *fields.OPTIONAL)]
      for batch in file.iter_batches(256, columns=columns, use_threads=False):
        for row in batch.to_pylist():
          number += 1
          yield fields.from_row(f"{source.path}, row {number}", row, text_column)
        source.move_to(size * number // file.metadata.num_rows)
  except (pyarrow.ArrowException, OSError, UnicodeError) as error:
    raise DamagedFile(
      f"{source.path} cannot be read past row {number}: it is cut short or damaged ({error}). Copy "
      "or download it again."
    ) from None


def read(source: Source, text_column: str) -> Iterator[Block]:
  return fields.as_blocks(_records(source, text_column))
