"""A bucket that behaves as the real one does on a bad day, or with other settings."""

import collections
import itertools
import json
import re
import types

import pytest
import tensorstore
from etils import epath

import plmx
from plmx import outages, storage
from plmx.checkpoints import checksums, layout, store
from plmx.errors import TemporaryError
from tests import emulator, support
from tests.train import toy_tasks

CONFIG = toy_tasks.toy_config(toy_tasks.Line, steps=2, checkpoint_every=1)


@pytest.fixture
def url(bucket, tmp_path, monkeypatch):
  monkeypatch.setattr(outages, "_FIRST_PAUSE_SECONDS", 1e-5)
  return f"{bucket}/{tmp_path.name}"


def losses(url):
  return [json.loads(line)["loss"] for line in storage.read(f"{url}/metrics.jsonl").splitlines()]


def is_upload_of(pattern, request):
  """An object's name is in the address, or else at the start of the body."""
  body = request.rfile.peek() if int(request.headers["Content-Length"] or 0) else b""
  text = request.path + body[:500].decode(errors="replace")
  return request.command == "POST" and bool(re.search(pattern, text))


def test_bursts_that_outlast_the_six_tries_of_gcsfs_change_nothing(url, tmp_path):
  asked, planted = collections.Counter(), collections.Counter()
  statuses = itertools.cycle([503, 429, 0, 500, 502])

  def burst(request):
    if emulator.is_from_tensorstore(request):  # Its pauses begin at a second.
      asked["arrays"] += 1
      if asked["arrays"] in (30, 31):
        planted["arrays"] += 1
        return 503 if asked["arrays"] == 30 else 0
      return None
    asked[request.command, request.path] += 1
    if request.command != "GET" and asked[request.command, request.path] % 8:
      planted[request.command] += 1
      return next(statuses)
    return 503 if asked[request.command, request.path] == 1 else None

  with emulator.faults(burst):
    result = plmx.run(CONFIG, url)
  assert planted["arrays"] == 2 and planted["POST"] > 100 and planted["DELETE"]
  assert result == plmx.run(CONFIG, tmp_path) and losses(url) == support.history(tmp_path, "loss")
  assert not any(checksums.verify(f"{url}/checkpoints/{step}") for step in (1, 2))


def test_an_outage_that_lasts_gives_status_75_and_the_run_resumes(url, monkeypatch, capsys):
  monkeypatch.setattr(outages, "PATIENCE_SECONDS", 0.05)
  monkeypatch.setattr("plmx.cli.common.get_config", lambda _: CONFIG)
  flags = "--config", "line", "--workdir", url
  with emulator.faults(lambda r: 503 if is_upload_of("checkpoints(/|%2F)2", r) else None):
    status, _, log = support.command(capsys, *flags)
  assert status == 75 and "Cannot write the checkpoint" in log and "should pass" in log
  for fault, want in ((503, 75), (429, 75), (0, 75), (403, 2)):
    with emulator.faults(lambda _, fault=fault: fault):
      assert support.command(capsys, *flags)[0] == want
  status, _, log = support.command(capsys, *flags)
  assert status == 0 and "from step 1" in log


@pytest.mark.parametrize("status, passes", [(503, True), (429, True), (0, True), (403, False)])
def test_a_fault_that_tensorstore_gives_up_on_is_told_from_a_mistake(url, status, passes):
  retries = {"max_retries": 1, "initial_delay": "1ms", "max_delay": "1ms"}
  spec = {"driver": "gcs", "bucket": "pail", "gcs_request_retries": retries}
  with emulator.faults(lambda _: status), pytest.raises(ValueError) as caught:
    tensorstore.KvStore.open(spec).result().write("array", b"x").result()
  assert isinstance(storage.explained(caught.value, "", ""), TemporaryError) == passes


@pytest.mark.parametrize("status", [503, 403])
def test_logs_that_cannot_be_sent_stop_nothing(url, monkeypatch, capsys, status):
  monkeypatch.setattr(outages, "PATIENCE_SECONDS", 0.05)
  logs = "report.html|metrics.jsonl|tfevents"
  with emulator.faults(lambda request: status if is_upload_of(logs, request) else None):
    result = plmx.run(CONFIG, url)
  assert "metrics.jsonl is not up to date" in capsys.readouterr().err
  assert not re.search(logs, " ".join(storage.names(url)))
  assert json.loads(storage.read(f"{url}/result.json")) == result
  assert layout.steps_in(f"{url}/checkpoints") == [1, 2]


def test_a_bucket_with_a_managed_key_and_soft_delete_serves_and_says_what_it_costs(url, capsys):
  def as_that_bucket(answer):
    if answer.get("kind") == "storage#bucket":
      return answer | {"softDeletePolicy": {"retentionDurationSeconds": "604800"}}
    if answer.get("kind") == "storage#objects":
      hashes = "crc32c", "md5Hash"
      items = [{k: v for k, v in item.items() if k not in hashes} for item in answer["items"]]
      return answer | {"items": items}
    return answer

  with emulator.answers(as_that_bucket):
    plmx.run(CONFIG, url)
    assert "billed for 7 days more" in capsys.readouterr().err
    assert (storage.fetch(url) / "result.json").read_bytes() == storage.read(f"{url}/result.json")
    assert checksums.verify(f"{url}/checkpoints/2") is None
    damaged = epath.Path(f"{url}/checkpoints/2/params/_METADATA")
    damaged.write_bytes(damaged.read_bytes()[::-1])
    assert "does not match its checksum" in checksums.verify(f"{url}/checkpoints/2")
  with emulator.answers(lambda a: a | {"softDeletePolicy": {"retentionDurationSeconds": "0"}}):
    storage.warn_of_soft_delete(url)
  assert "soft delete" not in capsys.readouterr().err


def test_credentials_that_only_gcsfs_knows_are_refused_before_the_first_step(url):
  with (
    emulator.faults(lambda request: 401 if emulator.is_from_tensorstore(request) else None),
    pytest.raises(plmx.Error, match="Federated and impersonated") as caught,
  ):
    plmx.run(CONFIG, url)
  assert caught.value.exit_status == 2 and storage.names(url) == [layout.OWNER]


def test_a_zonal_bucket_which_cannot_copy_sets_a_checkpoint_aside_by_renaming(url, monkeypatch):
  extended = support.need("gcsfs.extended_gcsfs")
  from google.api_core.exceptions import NotFound
  from google.cloud.storage_control_v2 import Folder, StorageLayout
  from google.longrunning.operations_pb2 import Operation

  place, renamed = epath.Path(f"{url}/checkpoints"), []
  (place / "3/params/_METADATA").write_bytes(b"{}")
  assert type(storage._filesystem()) is extended.ExtendedGcsFileSystem

  class StorageControl:
    """The gRPC service that knows a bucket's kind and its folders."""

    async def get_storage_layout(self, **_):
      return StorageLayout(location_type="zone")

    async def get_folder(self, request, **_):
      if "damaged" in request.name:
        raise NotFound(request.name)
      return Folder()

    async def rename_folder(self, request, **_):
      renamed.append((request.name.partition("/folders/")[2], request.destination_folder_id))
      return types.SimpleNamespace(result=self.done, operation=Operation(done=True))

    async def done(self, *_, **__):
      return True

  async def control():
    return StorageControl()

  client = place._backend.fs(place)
  monkeypatch.setattr(client, "_storage_layout_cache", {})
  monkeypatch.setattr(client, "_serves_control_api", lambda: True)
  monkeypatch.setattr(client, "_get_control_plane_client", control)
  aside = store.CheckpointStore(place).set_aside(3)
  assert renamed == [tuple(str(path).removeprefix("gs://pail/") for path in (place / "3", aside))]
