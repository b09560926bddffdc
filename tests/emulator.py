"""A Cloud Storage emulator on loopback, with every client kept from looking for the real one."""

import contextlib

import pytest

from tests import support

_CLIENTS = {
  "FSSPEC_GS_TOKEN": "anon",
  "FSSPEC_GCS_TOKEN": "anon",
  "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # That goes by gRPC, straight to Google.
  "GOOGLE_APPLICATION_CREDENTIALS": "/dev/null",  # So that no real account is found.
  "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",  # Tensorstore's, in place of a log-in.
}


def _with_generations(download):
  """Tensorstore needs this header, which the emulator leaves out."""

  def handle(request, response, storage, *args, **kwargs):
    with contextlib.suppress(support.need("gcp_storage_emulator.exceptions").NotFound):
      found = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
      response["x-goog-generation"] = found["generation"]
    download(request, response, storage, *args, **kwargs)

  return handle


def _with_either_quote(read):
  """gcloud puts the boundary of an upload's parts in single quotes."""

  def read_data(handler, query):
    if kind := handler.headers["Content-Type"]:
      handler.headers.replace_header("Content-Type", kind.replace("'", '"'))
    return read(handler, query)

  return read_data


@contextlib.contextmanager
def emulated_bucket():
  emulator, port = support.need("gcp_storage_emulator.server"), support.free_port()
  with pytest.MonkeyPatch.context() as patch:
    patch.setattr(emulator.objects, "download", _with_generations(emulator.objects.download))
    patch.setattr(emulator, "_read_data", _with_either_quote(emulator._read_data))
    for name in ("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"):
      patch.setenv(name, f"http://127.0.0.1:{port}")
    for name, value in _CLIENTS.items():
      patch.setenv(name, value)
    for protocol in ("gs", "gcs"):  # fsspec may have read the environment already.
      patch.setitem(support.need("fsspec.config").conf, protocol, {"token": "anon"})
    server = emulator.create_server("127.0.0.1", port, in_memory=True, default_bucket="pail")
    server.start()
    try:
      yield "gs://pail"
    finally:
      server.stop()
