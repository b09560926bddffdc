"""A Cloud Storage emulator on loopback, with every client kept from looking for the real one.

gcsfs has the class that users get. Given a plain HTTP address, that makes no gRPC call.
"""

import contextlib
import json

import pytest

from plmx import storage
from tests import support

_CLIENTS = {
  "FSSPEC_GS_TOKEN": "anon",
  "FSSPEC_GCS_TOKEN": "anon",
  "GOOGLE_APPLICATION_CREDENTIALS": "/dev/null",  # So that no real account is found.
  "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",  # Tensorstore's, in place of a log-in.
}


def _with_generations(download):
  """Tensorstore needs this header, which the emulator leaves out."""

  def handle(request, response, stored, *args, **kwargs):
    with contextlib.suppress(support.need("gcp_storage_emulator.exceptions").NotFound):
      found = stored.get_file_obj(request.params["bucket_name"], request.params["object_id"])
      response["x-goog-generation"] = found["generation"]
    download(request, response, stored, *args, **kwargs)

  return handle


def _with_either_quote(read):
  """gcloud puts the boundary of an upload's parts in single quotes."""

  def read_data(handler, query):
    if kind := handler.headers["Content-Type"]:
      handler.headers.replace_header("Content-Type", kind.replace("'", '"'))
    return read(handler, query)

  return read_data


_MOVE = (
  r"/storage/v1/b/(?P<bucket_name>(?P<dest_bucket_name>[^/]+))"
  r"/o/(?P<object_id>.+)/moveTo/o/(?P<dest_object_id>.+)"
)


def _move(request, response, stored):
  """gcsfs asks for this first, and the emulator lacks it."""
  support.need("gcp_storage_emulator.server").objects.copy(request, response, stored)
  if response.status == 200:
    stored.delete_file(request.params["bucket_name"], request.params["object_id"])


@contextlib.contextmanager
def emulated_bucket():
  emulator, port = support.need("gcp_storage_emulator.server"), support.free_port()
  with pytest.MonkeyPatch.context() as patch:
    patch.setattr(emulator.objects, "download", _with_generations(emulator.objects.download))
    patch.setattr(emulator, "_read_data", _with_either_quote(emulator._read_data))
    patch.setattr(emulator, "HANDLERS", ((_MOVE, {"POST": _move}), *emulator.HANDLERS))
    patch.setattr(emulator.server.HTTPServer, "request_queue_size", 512)  # Clients ask at once.
    # It would rewrite its list of all objects at each upload, for a restart that never comes.
    patch.setattr(emulator.Storage, "_write_config_to_file", lambda _: None)
    for name in ("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"):
      patch.setenv(name, f"http://127.0.0.1:{port}")
    for name, value in _CLIENTS.items():
      patch.setenv(name, value)
    for protocol in ("gs", "gcs"):  # fsspec may have read the environment already.
      patch.setitem(support.need("fsspec.config").conf, protocol, {"token": "anon"})
    storage.configure_clients()  # Before a test's own use of epath makes one.
    server = emulator.create_server("127.0.0.1", port, in_memory=True, default_bucket="pail")
    server.start()
    try:
      yield "gs://pail"
    finally:
      server.stop()


@contextlib.contextmanager
def faults(fault_of):
  """Answers a request with the status `fault_of(request)`: not at all if 0, as usual if None."""
  router = support.need("gcp_storage_emulator.server").Router
  usual = router.handle

  def handle(self, method):
    request = self._request_handler
    if (status := fault_of(request)) is None:
      return usual(self, method)
    request.rfile.read(int(request.headers["Content-Length"] or 0))
    if status:
      body = json.dumps({"error": {"code": status, "message": "Planted"}}).encode()
      request.send_response(status)
      request.send_header("Content-Length", str(len(body)))
      request.end_headers()
      request.wfile.write(body)

  with pytest.MonkeyPatch.context() as patch:
    patch.setattr(router, "handle", handle)
    yield


def is_from_tensorstore(request):
  return request.headers["Authorization"] == f"Bearer {_CLIENTS['GOOGLE_AUTH_TOKEN_FOR_TESTING']}"


@contextlib.contextmanager
def answers(change):
  """Every JSON answer is `change(answer)`."""
  response = support.need("gcp_storage_emulator.server").Response
  usual = response.json
  with pytest.MonkeyPatch.context() as patch:
    patch.setattr(response, "json", lambda self, answer: usual(self, change(answer)))
    yield
