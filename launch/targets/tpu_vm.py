"""The scripts that each VM of a slice runs as root, whenever it boots and shuts down."""

import shlex

from plmx.checkpoints import layout
from plmx.errors import TemporaryError
from plmx.launch import bundle
from plmx.launch.job import FOLDER, Job
from plmx.launch.plan import Command

# In the launch's folder in the bucket. `wanted` exists for as long as the job should run.
WANTED, EXIT = "wanted", "exit-status"
_HEAD = """\
#!/bin/bash
export HOME="${{HOME:-/root}}"
workdir={workdir}
place="$workdir/{folder}"
mkdir -p "$HOME/plmx-job" && cd "$HOME/plmx-job" || exit
exec >> job.log 2>&1
send_log() {{ gcloud storage cp job.log "$place/logs/$(hostname).log" 2> /dev/null; }}
"""
_STARTUP = """\
rm -f python.pid shutting-down
touch checkpoints

# Only a bucket that answers can say no.
is_wanted() {{
  names=$(gcloud storage ls "$place/") || return 0
  grep -qxF "$place/{wanted}" <<< "$names"
}}
list_checkpoints() {{
  names=$(gcloud storage ls "$workdir/{checkpoints}" 2> /dev/null) || return
  echo "$names" > checkpoints
}}
set_up() {{
  gcloud storage cp "$place/{archive}" code.tar.gz && tar -xzf code.tar.gz &&
    {install}
}}

while sleep 60; do
  send_log
  list_checkpoints
  is_wanted || [ ! -e python.pid ] || kill "$(< python.pid)"
done &
trap "kill $!" EXIT

while is_wanted; do
  status={temporary}
  if [ -n "$is_set_up" ] || set_up; then
    is_set_up=1
    PYTHONPATH="$PWD:$PWD/{code}" {main} &
    echo $! > python.pid
    wait $!
    status=$?
    rm python.pid
  fi
  [ -e shutting-down ] && exit  # The job is still wanted.
  # 2 is a mistake, which would only happen again.
  case $status in 0 | 2) break ;; esac

  # Anything else may pass, or be another host's. A new checkpoint forgives what came before it.
  list_checkpoints
  if [ -z "$failing_since" ] || [ "$(< checkpoints)" != "$saved" ]; then
    failing_since=$SECONDS crashes=0 saved=$(< checkpoints)
  fi
  # 1 is a traceback or a stall. It counts only while the bucket works.
  [ $status -eq 1 ] && send_log && crashes=$((crashes + 1))
  ((crashes >= 3 || SECONDS - failing_since >= {retry_minutes} * 60)) && break
  echo "The job ended with status $status. Starting it again."
  sleep 30
done

for _ in {{1..10}}; do
  is_wanted || break
  echo $status | gcloud storage cp - "$place/{exit}" && gcloud storage rm "$place/{wanted}" && break
  sleep 30
done
send_log
sleep 30  # For the other hosts' logs.
# It is refused until the last host of the slice has been provisioned.
until {delete} --async; do sleep 60; done
"""
# Stopping the start-up script's service signals none of the script's children.
_SHUTDOWN = """\
touch shutting-down
if pid=$(cat python.pid 2> /dev/null) && kill "$pid"; then
  timeout 300 tail --pid="$pid" --follow /dev/null  # plmx saves, and exits.
fi
send_log
"""


def _head(workdir: str) -> str:
  return _HEAD.format(workdir=shlex.quote(workdir), folder=FOLDER)


def archive_name(code: bundle.Bundle) -> str:
  return f"{code.fingerprint}.tar.gz"


def startup_script(job: Job, code: bundle.Bundle, delete: Command, retry_minutes: int) -> str:
  """Trains until the run ends, is stopped or keeps failing. Then it gives the slice back."""
  return _head(job.workdir) + _STARTUP.format(
    archive=archive_name(code),
    install=" &&\n    ".join(bundle.install_commands()),
    code=bundle.CODE,
    main=shlex.join([".venv/bin/python", *job.arguments(code.experiment)]),
    checkpoints=f"{layout.CHECKPOINTS}/[0-9]*/{layout.CHECKSUMS}",
    temporary=TemporaryError.exit_status,
    retry_minutes=retry_minutes,
    exit=EXIT,
    wanted=WANTED,
    delete=shlex.join(delete),
  )


def shutdown_script(job: Job) -> str:
  return _head(job.workdir) + _SHUTDOWN
