"""Checks on a model's input. JAX would clamp a wrong index and carry on."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Int

from plmx.errors import Error


def as_texts(texts: Iterable[str]) -> list[str]:
  if isinstance(texts, str):
    raise Error(f"Texts come as a list, but got the one string {texts[:40]!r}. Write [text].")
  texts = list(texts)
  for number, text in enumerate(texts):
    if not isinstance(text, str):
      raise Error(f"texts[{number}] is {text!r}, which is no string. Remove or convert it.")
    try:
      text.encode()
    except UnicodeError as error:
      raise Error(f"texts[{number}] is not valid Unicode ({error}). Decode it again.") from None
  return texts


def as_indices(name: str, values: Any, count: int) -> Int[np.ndarray, "..."]:
  """`values` as an array of whole numbers from 0 to `count` - 1."""
  try:
    array = np.asarray(values)
  except ValueError:
    raise Error(
      f"The rows of {name} differ in length. Pad them, and mark the padding in attention_mask."
    ) from None
  is_whole = array.dtype.kind in "biu" or (array.dtype.kind == "f" and (array % 1 == 0).all())
  if not is_whole:
    raise Error(f"{name} must hold whole numbers, but is {array.dtype}. Ids come from tokenize().")
  if len(wrong := np.argwhere((array < 0) | (array >= count))):
    raise Error(
      f"{name}{wrong[0].tolist()} is {array[*wrong[0]]}, but this model takes 0 to {count - 1} "
      "there. Use the model's own tokenizer."
    )
  return array.astype(np.int32)


def check_length(what: str, length: int, longest: int | None) -> None:
  if longest is not None and length > longest:
    raise Error(
      f"{what} has {length} tokens, but the model's position table ends at {longest}. Shorten or "
      "split it."
    )
