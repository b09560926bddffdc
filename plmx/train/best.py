"""The weights that have scored best so far. They lie in best/STEP, with their scores."""

import math
import shutil
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp

from plmx import files
from plmx.errors import Error, suggestion
from plmx.interop.native import BEST, PARAMS, steps_in
from plmx.tasks.base import Tree

FORMAT, FORMAT_VERSION = "best scores", 1
_SCORES = "scores.json"


class Best:
  """All its state is on disk, so a resumed run chooses as an unbroken one does."""

  def __init__(self, workdir: Path, metric: str | None) -> None:
    self._folder, self.metric = workdir.resolve() / BEST, metric

  def kept(self) -> dict[str, Any] | None:
    """`best_step` and the evaluation at that step."""
    for step in steps_in(self._folder)[-1:]:
      stored = files.read_versioned(self._folder / str(step) / _SCORES, FORMAT, FORMAT_VERSION)
      return {"best_step": step, **stored["scores"]}
    return None

  def _merit(self, scores: dict[str, Any]) -> float:
    if (key := f"eval/{self.metric}") not in scores:
      known = [name.removeprefix("eval/") for name in scores]
      raise Error(f"The evaluation has no {self.metric}. {suggestion(str(self.metric), known)}")
    if scores[key] is None or math.isnan(scores[key]):
      return -math.inf
    return -scores[key] if key.endswith("loss") else scores[key]

  def offer(self, step: int, params: Tree, scores: dict[str, float]) -> None:
    """Of equal scores the later wins: a model that is stuck on one class still learns."""
    if not self.metric or not scores:
      return
    merit, kept = self._merit(scores), self.kept()
    # A run that died after keeping a step meets that step, and those before it, again.
    if kept and (step <= kept["best_step"] or merit < self._merit(kept)):
      return
    with files.new_folder(self._folder / str(step)) as draft, ocp.StandardCheckpointer() as saver:
      saver.save(draft / PARAMS, params)
      header = {"format": FORMAT, "format_version": FORMAT_VERSION}
      files.write_json(draft / _SCORES, header | {"scores": scores})
      saver.wait_until_finished()
    for other in self._folder.iterdir():
      if other.name != str(step):
        shutil.rmtree(other, ignore_errors=True)

  def restore(self, shapes: Tree) -> Tree:
    with ocp.StandardCheckpointer() as checkpointer:
      return checkpointer.restore(self._folder / str(steps_in(self._folder)[-1]) / PARAMS, shapes)
