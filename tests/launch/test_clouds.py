"""The real gcloud against a mock of Cloud TPU on loopback, and SkyPilot's own parsers."""

import http.server
import json
import os
import pathlib
import subprocess
import threading

import pytest
import yaml
from etils import epath

from plmx import storage
from plmx.launch.job import name_of
from plmx.launch.targets import tpu
from tests import support
from tests.launch.conftest import REMOTE, scripts_of, tool


class CloudTPU(http.server.BaseHTTPRequestHandler):
  """The first request finds no capacity. The second runs to its end."""

  def reply(self, body):
    self.send_response(200)
    self.end_headers()
    self.wfile.write(json.dumps(body).encode())

  def do_POST(self):
    server, (parent, _, query) = self.server, self.path.removeprefix("/v2/").partition("?")
    server.created.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
    name = next(part[17:] for part in query.split("&") if part.startswith("queuedResourceId="))
    state = {"state": "FAILED", "failedData": {"error": {"code": 8, "message": "No capacity."}}}
    server.resources = [{"name": f"{parent}/{name}", "state": state}]
    if len(server.created) > 1:
      server.resources = []  # Its VMs have deleted it.
      epath.Path(f"{server.place}/exit-status").write_bytes(b"0\n")
      epath.Path(f"{server.place}/wanted").unlink()
    self.reply({"name": "projects/p/locations/z/operations/1", "done": True})

  def do_DELETE(self):
    self.server.resources = []
    self.reply({"name": "projects/p/locations/z/operations/2", "done": True})

  def do_GET(self):
    listed = {"queuedResources": self.server.resources}
    self.reply(listed if "queuedResources?" in self.path else {"done": True, "response": {}})

  def log_message(self, *_):
    pass


@pytest.fixture
def cloud(bucket, tmp_path, monkeypatch):
  tool("gcloud")
  with http.server.HTTPServer(("127.0.0.1", 0), CloudTPU) as server:
    server.created, server.resources, server.place = [], [], f"{bucket}/spot/.launch"
    settings = {
      "CONFIG": tmp_path,
      "API_ENDPOINT_OVERRIDES_TPU": f"http://127.0.0.1:{server.server_port}/",
      "API_ENDPOINT_OVERRIDES_STORAGE": f"{os.environ['STORAGE_EMULATOR_HOST']}/storage/v1/",
      "AUTH_DISABLE_CREDENTIALS": True,
      "CORE_CHECK_GCE_METADATA": False,
      "CORE_DISABLE_USAGE_REPORTING": True,
      "COMPONENT_MANAGER_DISABLE_UPDATE_CHECK": True,
      "STORAGE_PROCESS_COUNT": 1,
      "STORAGE_MAX_RETRIES": 0,
    }
    for name, value in settings.items():
      monkeypatch.setenv(f"CLOUDSDK_{name}", str(value))
    threading.Thread(target=server.serve_forever).start()
    yield server
    server.shutdown()


def test_a_spot_pod_is_rented_again_after_a_stock_out(project, cloud, bucket, capsys, monkeypatch):
  monkeypatch.setattr(tpu, "POLL_SECONDS", 0)
  epath.Path(project / "corpus/manifest.json").copy(f"{bucket}/text/manifest.json")
  where = ("--zone=us-west4-a", "--project=some-project", f"--workdir={bucket}/spot")
  flags = ("--topology=v5e-16", "--slices=2", "--spot", f"--config.data.path={bucket}/text")
  status, results, log = support.command(
    capsys, "launch", "tpu", *where, *flags, "--config=nezha_tiny"
  )
  assert results == [{"name": name_of(f"{bucket}/spot"), "exit_status": 0}], log
  first, second = cloud.created
  assert first == second and "spot" in first and not cloud.resources
  (spec,) = first["tpu"]["nodeSpec"]
  assert spec["multisliceParams"]["nodeCount"] == 2
  assert spec["node"]["acceleratorType"] == "v5litepod-16"
  (archive,) = (name for name in storage.listing(cloud.place) if name.endswith(".tar.gz"))
  scripts = spec["node"]["metadata"]
  assert archive in scripts["startup-script"] and "python.pid" in scripts["shutdown-script"]
  assert "FAILED (No capacity.)" in log


SKY_PARSES = """
import json, shlex, socket, sys
socket.socket.connect = socket.getaddrinfo = None
import sky, yaml
from sky.client.cli import command
from sky.utils import common_utils, schemas
task, commands = json.load(sys.stdin)
common_utils.validate_schema(task := yaml.safe_load(task), schemas.get_task_schema())
common_utils.validate_schema(task["resources"], schemas.get_resources_schema())
for _, group, verb, *flags in map(shlex.split, commands):
  command.cli.commands[group].commands[verb].make_context(verb, flags)
choices = sky.Resources.from_yaml_config(json.loads(json.dumps(task["resources"])))
print(json.dumps([task, [(r.network_tier.value, r.accelerators, r.disk_size) for r in choices]]))
"""


def test_skypilot_accepts_the_task_and_the_commands(project, capsys):
  python = pathlib.Path(tool("sky")).resolve().with_name("python")
  (project / "own.yaml").write_text("volumes: {/shared: my-volume}\nresources: {disk_size: 512}\n")
  flags = ["--config=nezha_tiny", "--workdir=/shared/run", "--config.data.path=/shared/corpus"]
  flags += ["--accelerators=H100:8", "--nodes=2", "--spot", "--infra=kubernetes", "--task=own.yaml"]
  shown = [
    support.command(capsys, "launch", "skypilot", action, *flags, "--dry_run")[1][0]
    for action in ("start", "status", "logs", "stop")
  ]
  given = json.dumps([*shown[0]["files"].values(), [each["commands"][0] for each in shown]])
  env = os.environ | {"SKYPILOT_DISABLE_USAGE_COLLECTION": "1", "HOME": str(project)}
  done = subprocess.run(
    [python, "-c", SKY_PARSES], input=given, env=env, capture_output=True, text=True
  )
  assert done.returncode == 0, done.stderr
  task, choices = json.loads(done.stdout)
  assert task["num_nodes"] == 2
  assert choices == [[tier, {"H100": 8}, 512] for tier in ("best", "standard")]
  node = {
    "SKYPILOT_NODE_IPS": "10.0.0.1\n10.0.0.2",
    "SKYPILOT_NUM_NODES": "2",
    "SKYPILOT_NODE_RANK": "1",
  }
  program = '.venv/bin/python() { echo "$@"; }\n' + task["run"]
  said = subprocess.check_output(["bash", "-c", program], env=os.environ | node, text=True)
  assert said.endswith("--coordinator 10.0.0.1:8476 --num_processes 2 --process_id 1\n")
  assert "--config.checkpoint_minutes=5" in said


@pytest.mark.parametrize(
  "nodes, own", [(1, {}), (2, {"network_tier": "standard"}), (2, {"image_id": "ami-1"})]
)
def test_one_node_and_the_users_own_choice_get_no_other_network(
  project, no_code, capsys, nodes, own
):
  (project / "own.yaml").write_text(json.dumps({"resources": own}))
  flags = (*REMOTE, f"--nodes={nodes}", "--task=own.yaml")
  (text,) = scripts_of(capsys, "skypilot", *flags).values()
  assert yaml.safe_load(text)["resources"].keys() == {"job_recovery", *own}
