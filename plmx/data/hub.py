"""Files of a model, from a local folder or the Hugging Face hub."""

import re
from pathlib import Path

from plmx import log
from plmx.errors import Error, TemporaryError

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FILE_ENDINGS = (".txt", ".json", ".model", ".bin", ".safetensors")
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


def _status(error: BaseException | None) -> int | None:
  return getattr(getattr(error, "response", None), "status_code", None)


def model_file(source: str, name: str) -> Path | None:
  """The file `name` of a folder or hub id, downloaded if need be; None if it has no such file."""
  if Path(source).is_dir():
    return Path(source, name) if Path(source, name).is_file() else None
  if Path(source).exists() or not _HUB_ID.fullmatch(source) or source.endswith(_FILE_ENDINGS):
    raise Error(f"{source} is neither an existing folder nor a Hugging Face id. Check the path.")

  import huggingface_hub
  from huggingface_hub import errors

  try:
    return Path(huggingface_hub.hf_hub_download(source, name))
  except errors.LocalEntryNotFoundError as error:
    # A mirror answers with a bare status, which the client takes for a lost connection.
    status = _status(error.__cause__)
    if status == 404 or huggingface_hub.try_to_load_from_cache(source, name) is not None:
      return None  # The hub says, or the cache remembers, that the model has no such file.
    is_cached = isinstance(huggingface_hub.try_to_load_from_cache(source, "config.json"), str)
    if is_cached and not status:
      log.warn(f"The hub cannot be reached, and the cached {source} has no {name}. Going without.")
      return None
    answer = f"answered with status {status}" if status else "cannot be reached"
    problem = f"the hub {answer} and its {name} is not in the local cache"
  except errors.EntryNotFoundError:
    return None
  except errors.GatedRepoError:
    raise Error(
      f"{source} is a gated model, and this machine has no access to it. Accept its terms on its "
      f"page on the hub, and {_LOG_IN}."
    ) from None
  except Exception as error:  # The hub's HTTP client, and so its exceptions, vary by version.
    status = _status(error)
    problem = f"the hub answered: {str(error).strip().splitlines()[0]}"
  if status in (401, 403, 404):  # The hub does not say whether a private model exists.
    raise Error(
      f"{source} is not a local folder, and the hub has no such model that this machine may read "
      f"(status {status}). Check the name. If the model is private, {_LOG_IN}."
    )
  if status and (status == 429 or status >= 500):
    raise TemporaryError(f"{source} is not a local folder, and {problem}. Try again later.")
  raise Error(
    f"{source} is not a local folder, and {problem}. Check the name and the network, or download "
    "the model elsewhere and give its folder."
  )
