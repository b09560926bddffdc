"""Data sets written by TensorFlow Datasets itself, with its cloud look-ups off."""

import json

from tensorboard.summary.writer.record_writer import RecordWriter

from tests import support


def library():
  support.need("array_record")
  tfds = support.need("tensorflow_datasets")
  from tensorflow_datasets.core import visibility
  from tensorflow_datasets.core.utils import gcs_utils

  gcs_utils._is_gcs_disabled = True
  visibility.set_availables([visibility.DatasetType.TFDS_PUBLIC])
  return tfds


def write(root, name, splits, features, file_format="array_record"):
  """Prepares `name` or `name/config` from each split's records, and returns its folder."""
  tfds = library()
  dataset, _, config = name.partition("/")

  class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
    name = dataset
    VERSION = tfds.core.Version("1.0.0")
    BUILDER_CONFIGS = [tfds.core.BuilderConfig(name=config)] if config else []

    def _info(self):
      return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
      return {split: self._generate_examples(records) for split, records in splits.items()}

    def _generate_examples(self, records):
      yield from enumerate(records)

  builder = Builder(data_dir=root, file_format="array_record")
  builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
  folder = root / name / "1.0.0"
  if file_format == "tfrecord":
    _rewrite_as_tfrecord(folder)
  return folder


def _rewrite_as_tfrecord(folder):
  """TFDS needs TensorFlow for this form, so TensorBoard frames the same records."""
  from array_record.python.array_record_module import ArrayRecordReader

  for path in list(folder.glob("*.array_record-*")):
    with open(path.with_name(path.name.replace("array_record", "tfrecord")), "wb") as file:
      writer = RecordWriter(file)
      for payload in ArrayRecordReader(str(path)).read_all():
        writer.write(payload)
    path.unlink()
  info = json.loads((folder / "dataset_info.json").read_text())
  (folder / "dataset_info.json").write_text(json.dumps(info | {"fileFormat": "tfrecord"}))
