"""The hub's own client, against a server on loopback that refuses as the hub does."""

import http.server
import threading

import pytest

import plmx
from plmx.data import hub

ANSWERS = {
  "gated": (401, "GatedRepo"),
  "unaccepted": (403, "GatedRepo"),
  "private": (401, "RepoNotFound"),
  "other": (404, "RepoNotFound"),
  "forbidden": (403, ""),  # To a token that may not read this model.
  "busy": (503, ""),
}


class Hub(http.server.BaseHTTPRequestHandler):
  def do_HEAD(self):
    status, code = ANSWERS.get(self.path.split("/")[2], (404, ""))
    self.send_response(status)
    self.send_header("X-Error-Code", code)
    self.send_header("Content-Length", "0")
    self.end_headers()

  do_GET = do_HEAD

  def log_message(self, *_):
    pass


@pytest.fixture(scope="module")
def address():
  with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
    threading.Thread(target=server.serve_forever).start()
    yield f"http://127.0.0.1:{server.server_port}"
    server.shutdown()


@pytest.mark.parametrize(
  "model, words, status",
  [
    ("gated", "gated model.*Accept its terms.*hf auth login", 2),
    ("unaccepted", "gated model.*Accept its terms", 2),
    ("private", "private.*hf auth login.*HF_TOKEN", 2),
    ("other", "Check the name", 2),
    ("forbidden", "status 403.*hf auth login", 2),
    ("busy", "status 503.*later", 75),
  ],
)
def test_a_refusal_names_its_cause(address, tmp_path, monkeypatch, model, words, status):
  settings = {
    "ENDPOINT": address,
    "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
    "HF_HUB_CACHE": str(tmp_path),
    "HF_HUB_OFFLINE": False,
    "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
  }
  for name, value in settings.items():
    monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
  monkeypatch.setattr("time.sleep", lambda _: None)  # The client's own pauses between tries.
  with pytest.raises(plmx.Error, match=words) as raised:
    hub.model_file(f"someone/{model}", "config.json")
  assert raised.value.exit_status == status
