"""`plmx.load`, and the model that it returns."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import scipy.special
from jaxtyping import Array, Float, Int

from plmx import files, log
from plmx.checkpoints.saved_model import SavedModel
from plmx.config.keys.text import OWN_CODE
from plmx.data.task_rows import Pieces, TaskRows
from plmx.errors import Error
from plmx.inference import embedding
from plmx.inference.batching import Row, blocks, bucket_length, padded, run_in_buckets
from plmx.inference.predict import Predictor
from plmx.interop.export import export
from plmx.interop.signature import ModelInputs, encoder_inputs, matmul_precision
from plmx.interop.sources import log_loaded, open_to_run
from plmx.models.heads import HeadedModel
from plmx.models.layers import INSIDE, MAPS, Tokens
from plmx.models.pooling import Pooling
from plmx.tasks.embedding_inputs import layout_after
from plmx.train import hardware

# Traced functions of (module, tokens, class_positions), and then any arguments of their own.
Method = Callable[..., Any]


def _as_texts(texts: Iterable[str]) -> list[str]:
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


def _as_indices(name: str, values: Any, count: int) -> Int[np.ndarray, "..."]:
  """`values` as an array of whole numbers from 0 to `count` - 1. JAX would clamp any other."""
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


def _as_layers(layers: Any, count: int) -> Int[np.ndarray, "*N"]:
  known = range(-count - 1, count + 1)
  chosen = np.asarray(list(layers) if isinstance(layers, Iterable) else layers)
  if isinstance(layers, str) and layers == "all":
    return np.arange(count + 1)
  if chosen.dtype.kind != "i" or not np.isin(chosen, known).all():
    raise Error(f"layers is {layers!r}. Give `all`, or one or more numbers from 0 to {count}.")
  return chosen


def _check_length(what: str, length: int, longest: int | None) -> None:
  if longest is not None and length > longest:
    raise Error(
      f"{what} has {length} tokens, but the model's positions end at {longest}. Shorten or "
      "split it."
    )


@functools.cache
def _states_of(layers: tuple[int, ...]) -> Method:
  def method(module: HeadedModel, tokens: Tokens, _: Array) -> list[Float[Array, "B L D"]]:
    states = module.states(tokens)
    return [states[layer].astype("float32") for layer in layers]

  return method


def _mask_logits(module: Any, tokens: Tokens, _: Array, positions: Array) -> Array:
  return module.mask_logits(tokens, positions)


class Model:
  """A trained encoder with its tokenizer and head. `module` and `params` are plain Flax."""

  def __init__(self, saved: SavedModel) -> None:
    self.saved = saved
    self.module = saved.module
    self.config = saved.config
    self.head = saved.head
    self.tokenizer = saved.tokenizer
    self.params = jax.device_put(saved.params)
    self._apply = jax.jit(self._traced, static_argnums=0)
    self._maps = jax.jit(self._traced_maps)
    vectors = functools.partial(embedding.vectors, self.module)
    self._compiled_vectors = jax.jit(vectors, static_argnums=0)
    # The user's own code might let the texts of a row see each other.
    can_pack = not saved.own_code and not self.config.against_packing
    self._texts_in_a_row = embedding.MOST_TEXTS_IN_A_ROW if can_pack else 1

  def __repr__(self) -> str:
    cfg = self.config
    return (
      f"<plmx model {self.saved.source}: {cfg.encoder}, {cfg.num_layers} layers of width "
      f"{cfg.hidden_size}, head {self.head.kind}>"
    )

  def _traced(self, method: Method | None, params: Any, inputs: ModelInputs, *more: Any) -> Any:
    arguments = encoder_inputs(inputs, self.config, self.tokenizer)
    with matmul_precision(self.config):
      return self.module.apply({"params": params}, *arguments, *more, method=method)

  def run(self, rows: Sequence[Row], method: Method | None = None) -> list[Any]:
    """For each row, the head's outputs or those of `method`, which is compiled once an object."""
    longest = self.config.max_length
    _check_length("A row", max((len(row.ids) for row in rows), default=0), longest)
    function = functools.partial(self._apply, method)
    return run_in_buckets(function, self.params, rows, self.tokenizer.special("pad"), longest)

  def tokenize(self, texts: Iterable[str]) -> list[list[int]]:
    """Each text's ids, with the special tokens. Nothing is cut."""
    tokenizer = self.tokenizer
    splits = tokenizer.conventions.split_special_tokens
    backend = tokenizer.literal_backend if splits else tokenizer.backend
    return [row.ids for row in backend.encode_batch(_as_texts(texts))]

  def decode(self, ids: Any) -> Any:
    """The text of a list of ids, or the texts of a list of such lists."""
    if len(ids) and np.ndim(ids[0]):
      return [self.decode(row) for row in ids]
    ids = _as_indices("ids", ids, self.tokenizer.vocab_size)
    return self.tokenizer.backend.decode(ids.tolist(), skip_special_tokens=False)

  def hidden_states(
    self,
    input_ids: Any,
    attention_mask: Any = None,
    token_type_ids: Any = None,
    layers: int | Iterable[int] | str = -1,
  ) -> Float[np.ndarray, "*N B L D"]:
    """A layer's output, where 0 is the embeddings. Several `layers`, or `all`, are stacked.

    Without a mask every token is real; without types all are 0.
    """
    cfg = self.config
    chosen = _as_layers(layers, cfg.num_layers)
    ids = _as_indices("input_ids", input_ids, cfg.vocab_size)
    if ids.ndim != 2 or not ids.size:
      raise Error(f"input_ids has the shape {ids.shape}, but needs [rows, tokens]. Write [ids].")
    _check_length("Each row of input_ids", ids.shape[1], cfg.max_length)

    def beside_ids(name: str, values: Any, count: int, default: int) -> np.ndarray:
      array = np.full_like(ids, default) if values is None else _as_indices(name, values, count)
      if array.shape != ids.shape:
        raise Error(f"{name} has the shape {array.shape}, but input_ids has {ids.shape}.")
      return array

    mask = beside_ids("attention_mask", attention_mask, 2, 1)
    type_ids = beside_ids("token_type_ids", token_type_ids, self.saved.num_token_types, 0)
    by_row = self.run(list(map(Row, ids, type_ids, mask)), _states_of(tuple(chosen.flat)))
    states = np.stack(by_row, 1)[:, :, : ids.shape[1]]
    return states.reshape(*chosen.shape, *states.shape[1:])

  def attention_maps(self, text: str) -> dict[str, Any]:
    """The text's `tokens`, and `weights` as [layers, heads, queries, keys].

    Prompts come first among the keys, and those at the input among the queries too.
    """
    if self.saved.own_code.keys() & {"attention", "attention_module"}:
      raise Error(
        f"{self.saved.source} has an attention of your own, whose weights plmx cannot see."
      )
    row = self.tokenizer.backend.encode(_as_texts([text])[0])
    _check_length("The text", len(row.ids), self.config.max_length)
    inputs = padded([Row(row.ids, row.type_ids)], (1, len(row.ids)), self.tokenizer.special("pad"))
    return {"tokens": row.tokens, "weights": np.stack(self._maps(self.params, inputs))[:, 0]}

  def _traced_maps(self, params: Any, inputs: ModelInputs) -> list[Array]:
    tokens, _ = encoder_inputs(inputs, self.config, self.tokenizer)
    with matmul_precision(self.config):
      _, inside = self.module.apply({"params": params}, tokens, method="states", mutable=INSIDE)
    by_layer = inside[INSIDE]["encoder"]
    return [by_layer[f"layer_{n}"]["attention"][MAPS][0] for n in range(self.config.num_layers)]

  def check_fills_masks(self) -> None:
    if not hasattr(self.module, "mask_logits"):
      raise Error(
        f"{self.saved.source} has no head over the vocabulary, so it cannot fill masks. Use a "
        "pretrained model that has not been fine-tuned."
      )

  def fill_mask(self, text: str, top_k: int = 5) -> list[Any]:
    """The likeliest tokens for `[MASK]`, each with `token`, `id` and `score`, its probability.

    A text with several masks gives such a list for each.
    """
    self.check_fills_masks()
    tokenizer, mask_id = self.tokenizer, self.tokenizer.special("mask")
    (text,) = _as_texts([text])
    row = tokenizer.backend.encode(text.replace("[MASK]", tokenizer.pieces([mask_id])[0]))
    positions = np.flatnonzero(np.array(row.ids) == mask_id)
    if not len(positions) or top_k < 1:
      raise Error("fill_mask needs a text with [MASK] in it, and a top_k of at least 1.")
    _check_length("The text", len(row.ids), self.config.max_length)
    shape = (1, bucket_length(len(row.ids), self.config.max_length))
    inputs = padded([Row(row.ids, row.type_ids)], shape, tokenizer.special("pad"))
    logits = np.asarray(self._apply(_mask_logits, self.params, inputs, positions[None]))
    guesses = [
      [
        {"token": self.decode([token]).strip(), "id": token, "score": float(scores[token])}
        for token in np.argsort(-scores, kind="stable")[:top_k].tolist()
      ]
      for scores in scipy.special.softmax(logits[0, :, : tokenizer.vocab_size], axis=-1)
    ]
    return guesses if len(guesses) > 1 else guesses[0]

  def pooling(self, kind: str | None = None, normalize: bool | None = None) -> Pooling:
    """The model's own pooling, or else the mean, with these changes."""
    pooling = (self.saved.pooling or Pooling()).within(self.config.max_length)
    pooling = pooling._replace(kind=kind or pooling.kind)
    if normalize is not None:
      renormalize = normalize and pooling.dimensions is not None
      pooling = pooling._replace(normalize=normalize, renormalize=renormalize)
    pooling.check()
    if pooling.kind == "pooler" and "pooler" not in self.params:
      raise Error(f"{self.saved.source} has no pooler layer. Choose another pooling, such as cls.")
    return pooling

  def embed_counting_cuts(
    self, texts: Sequence[str], pooling: Pooling, prompt: str = ""
  ) -> tuple[Float[np.ndarray, "N D"], int]:
    """The vectors, and how many texts were longer than the pooling's `max_length`."""
    ids: list[np.ndarray] = []
    for some in blocks((prompt + text for text in texts), len):
      ids += [np.array(row.ids, np.int32) for row in self.tokenizer.encode_plain(some)]
    return self.embed_tokens(ids, pooling)

  def embed_tokens(
    self, texts: Sequence[np.ndarray], pooling: Pooling, prompt: str = ""
  ) -> tuple[Float[np.ndarray, "N D"], int]:
    """The same for texts that are ids already, without special tokens."""
    width = pooling.width(self.config.hidden_size)
    if not len(texts):
      return np.zeros((0, width), np.float32), 0
    ids, bounds = np.concatenate(texts), np.cumsum([0, *map(len, texts)])
    self.tokenizer.check_known(ids, "the input", refuse=False)
    longest = pooling.max_length or 2**31
    layout = layout_after(prompt, self.tokenizer, longest)
    max_tokens = longest - layout.num_special
    spans = self.tokenizer.kept_ranges(bounds[:-1, None], bounds[1:, None], max_tokens)
    pieces = Pieces(ids, np.zeros((0, 2), int), bounds[:-1], bounds[1:], ())
    rows = TaskRows(layout, pieces, spans, np.arange(len(texts)))
    function = functools.partial(self._vectors, pooling)
    vectors = embedding.embed_rows(
      function, self.params, rows, self.config.max_length, self._texts_in_a_row, width
    )
    return vectors, int(np.sum(np.diff(bounds) > max_tokens))

  def _vectors(
    self, pooling: Pooling, params: Any, batch: embedding.Packed
  ) -> Float[Array, "B S D"]:
    return self._compiled_vectors(pooling, params, batch)

  def embed(
    self,
    texts: Iterable[str],
    pooling: str | None = None,
    normalize: bool | None = None,
    prompt_name: str | None = None,
  ) -> Float[np.ndarray, "N D"]:
    """A vector for each text, after the model's prompt of that name, or else its default one.

    Texts that are too long are cut, and counted in a warning.
    """
    chosen = self.pooling(pooling, normalize)
    prompt = chosen.prompt(prompt_name)
    vectors, cut = self.embed_counting_cuts(_as_texts(texts), chosen, prompt)
    warn_of_cuts(cut, len(vectors), chosen)
    return vectors

  @functools.cached_property
  def _predictor(self) -> Predictor:
    return Predictor(self)  # Kept, so that its shapes compile once.

  def predict(self, records: Iterable[Any]) -> list[Any]:
    """What the model's head says of each record, in order."""
    if isinstance(records, str | Mapping):
      raise Error("predict takes a list of records, but got one record. Write [record].")
    return self._predictor.predict_records(records)

  def export(
    self, output: files.PathLike, format: str, max_length: int | None = None, int8: bool = False
  ) -> dict[str, Any]:
    """As `plmx export` does, in the format `hf`, `orbax` or `onnx`."""
    params = jax.device_get(self.params)  # These, since the caller may have replaced them.
    return export(self.saved.with_params(params), format, output, max_length, int8)


def warn_of_cuts(cut: int, total: int, pooling: Pooling) -> None:
  if cut:
    log.warn(
      f"{cut:,} of {total:,} texts are longer than the model's {pooling.max_length} tokens, and "
      "were cut there. Split them to embed all of their words."
    )


def load(
  model: files.PathLike,
  *,
  dtype: str = "float32",
  attention: Any = None,
  attention_module: Any = None,
  mlp_module: Any = None,
  norm_module: Any = None,
) -> Model:
  """From a run folder, one of its checkpoints, an export, or a Hugging Face folder or id.

  A model that was trained with your own `attention` function or modules needs them again here.
  """
  hardware.enable_compilation_cache()
  own = dict(zip(OWN_CODE, (attention, attention_module, mlp_module, norm_module), strict=True))
  return Model(log_loaded(open_to_run(model, dtype, **own)))
