"""When a trained label layer fits a new task, and which of its outputs each label gets.

A regression head learns standard scores. Its option `scale` turns them into the user's units.
"""

import dataclasses

import numpy as np

from plmx import log
from plmx.checkpoints.saved_model import Params, SavedModel
from plmx.data.tables.values import as_number
from plmx.data.task_files.labels import LabelIds
from plmx.models.heads import LABEL_LAYER, SCALE, TRAINED_HERE, Head, scale_of

# In standard deviations of the new scores. A step moves a weight by about the learning rate, so a
# layer that is further off than this would not get there in a run.
_MOST_OFFSET = 10.0
_LEAST_REACH, _USUAL_REACH, _MOST_REACH = 0.1, 2.0, 100.0


def _gives_scores(head: Head) -> bool:
  return head.task == "regress" or SCALE in head.options


def _outputs(old: Head, new: Head) -> list[int | None] | None:
  """For each new label, the old output that means it. None if the layer is for another task.

  It fits if either head has all the labels of the other. Numbers say nothing of a class's meaning,
  so those must be the very same.
  """
  if old.kind != new.kind or _gives_scores(old) != _gives_scores(new):
    return None
  if _gives_scores(new):
    return [0] if len(old.labels) == 1 else None
  found = list(map(LabelIds(old.labels).find, new.labels))
  shared = len(set(found) - {None})
  if shared == len(old.labels) == len(new.labels):
    return found
  if any(as_number(label) is None for label in new.labels):
    return found if 0 < shared == min(len(old.labels), len(new.labels)) else None
  numbers = list(map(str, range(len(old.labels))))
  by_number = not old.options.get(TRAINED_HERE) and sorted(numbers) == sorted(new.labels)
  return list(map(int, new.labels)) if by_number else None


def labels_to_keep(old: Head, new: Head) -> tuple[str, ...]:
  """The new head's labels, in the old one's order and with any that only the old one has."""
  found = _outputs(old, new)
  if found is None or None in found:
    return new.labels
  if len(set(found)) < len(old.labels):
    return old.labels
  return tuple(new.labels[n] for n in np.argsort(np.array(found)))


def inherit(layer: Params, old: Head, new: Head) -> Params:
  """What `new` starts with, which is nothing if the layer does not fit. A new label starts at 0."""
  if old.kind == new.kind and not new.labels:  # One logit for each choice.
    return layer
  if (found := _outputs(old, new)) is None:
    return {}
  if _gives_scores(new):
    return inherit_regression(layer, old, new)
  is_known = np.array([n is not None for n in found])
  outputs = [n or 0 for n in found]
  kernel = np.where(is_known, layer["kernel"][:, outputs], 0)
  bias = np.where(is_known, layer["bias"][outputs], 0)
  return {"kernel": kernel, "bias": np.zeros_like(bias) if new.options.get("unbiased") else bias}


def with_labels_of(model: SavedModel, new: Head) -> SavedModel | None:
  """With its outputs in the order of `new`'s labels. None unless it has just those."""
  old = model.head
  if old.kind == new.kind and not new.labels:
    return model
  found = _outputs(old, new)
  if found is None or None in found or len(found) != len(old.labels):
    return None
  layer = {name: x[..., found] for name, x in model.params[LABEL_LAYER].items()}
  return model.with_params(model.params | {LABEL_LAYER: layer})


def _rescaled(layer: Params, old: Head, new: Head) -> Params:
  """The layer with which `new` gives the scores that `old` gives with this one."""
  (old_mean, old_deviation), (mean, deviation) = scale_of(old), scale_of(new)
  kernel, bias = (np.asarray(layer[name], np.float64) for name in ("kernel", "bias"))
  return {
    "kernel": (kernel * old_deviation / deviation).astype(np.float32),
    "bias": ((bias * old_deviation + old_mean - mean) / deviation).astype(np.float32),
  }


def inherit_regression(layer: Params, old: Head, new: Head) -> Params:
  """It gives the same scores as before, or if those are in other units, the same ranking."""
  same = _rescaled(layer, old, new)
  # The layer's inputs lie between -1 and 1, so its outputs lie within `reach` of its bias.
  reach, offset = float(np.abs(same["kernel"]).sum()), float(np.abs(same["bias"]).max())
  is_near = _LEAST_REACH <= reach <= _MOST_REACH and offset <= np.clip(reach, 1, _MOST_OFFSET)
  if is_near or SCALE not in new.options or scale_of(old) == scale_of(new):
    return same
  log.info("The head gave scores in other units, so it is stretched and moved to fit these.")
  kernel = np.asarray(layer["kernel"], np.float32)
  factor = np.float32(_USUAL_REACH / (np.abs(kernel).sum() or 1))
  return {"kernel": kernel * factor, "bias": np.zeros_like(same["bias"])}


def in_own_units(model: SavedModel) -> SavedModel:
  """With the scale in the last layer's weights, where any other program will find it."""
  if SCALE not in model.head.options:
    return model
  options = {name: value for name, value in model.head.options.items() if name != SCALE}
  head = dataclasses.replace(model.head, options=options)
  params = model.params | {LABEL_LAYER: _rescaled(model.params[LABEL_LAYER], model.head, head)}
  return model.with_params(params, head=head)
