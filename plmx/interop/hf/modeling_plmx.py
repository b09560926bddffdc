"""A plmx encoder and its heads in PyTorch, for `trust_remote_code=True` in transformers.

It covers NEZHA, soft prompts, entities, and the other mixes for which transformers has no class.
`structure` in config.json says which parts a model has. plmx copies this file, and never runs it.
"""

import copy

import torch
from torch import nn
from torch.nn import functional
from transformers import PretrainedConfig, PreTrainedModel
from transformers import modeling_outputs as outputs
from transformers.activations import ACT2FN

MODEL_TYPE = "plmx"
_POOLER_ACTIVATIONS = {"bert": torch.tanh, "distilbert": torch.relu, "electra": functional.gelu}
_BUCKET_STARTS = (*range(1, 9), 12, 16, 23, 32, 46, 64, 91)
_ENTITY_INPUTS = ("entity_mask", "entity_vectors")
_ENTITY_BLOCK = {"norm": "post", "biases": True, "relative": None, "rotary": False}


class PlmxConfig(PretrainedConfig):
  model_type = MODEL_TYPE


def _linear(config, inputs, features):
  return nn.Linear(inputs, features, bias=config.structure["biases"])


def _norm(config, width):
  return nn.LayerNorm(width, config.layer_norm_eps, bias=config.structure["biases"])


def _sinusoid(positions, width):
  """Sines and cosines, interleaved. They are computed in float64, which not every device has."""
  frequencies = 10000.0 ** (-torch.arange(0, width, 2, dtype=torch.float64, device="cpu") / width)
  angles = positions.cpu()[..., None] * frequencies
  return torch.stack([angles.sin(), angles.cos()], -1).flatten(-2).float().to(positions.device)


def _rotated(x, positions, base):
  half = x.shape[-1] // 2
  frequencies = 1 / base ** (torch.arange(half, device=x.device) / half)
  angles = positions[..., None, None] * frequencies
  cos, sin, (first, second) = angles.cos(), angles.sin(), x.chunk(2, -1)
  return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class Embeddings(nn.Module):
  def __init__(self, config):
    super().__init__()
    self.structure, width = config.structure, config.structure["embedding_size"]
    self.word_embeddings = nn.Embedding(config.vocab_size, width)
    if self.structure["reads_types"]:
      self.token_type_embeddings = nn.Embedding(config.type_vocab_size, width)
    if self.structure["absolute"] == "learned":
      self.position_embeddings = nn.Embedding(config.max_position_embeddings, width)
    self.LayerNorm = _norm(config, width)
    self.dropout = nn.Dropout(config.hidden_dropout_prob)

  def forward(self, x, types, positions):
    if self.structure["reads_types"]:
      x = x + self.token_type_embeddings(types)
    if self.structure["absolute"] == "learned":
      x = x + self.position_embeddings(positions + self.structure["position_offset"])
    elif self.structure["absolute"] == "sinusoid":
      x = x * x.shape[-1] ** 0.5 + _sinusoid(positions, x.shape[-1]).to(x.dtype)
    return self.dropout(self.LayerNorm(x))


class SelfAttention(nn.Module):
  def __init__(self, config, window):
    super().__init__()
    self.structure, self.window, width = config.structure, window, config.hidden_size
    self.heads = config.num_attention_heads, width // config.num_attention_heads
    self.query, self.key, self.value = (_linear(config, width, width) for _ in range(3))
    if self.structure["relative"] == "learned":
      rows = 2 * self.structure["relative_clip"] + 1
      self.key_distances = nn.Embedding(rows, self.heads[1])
      self.value_distances = nn.Embedding(rows, self.heads[1])
    self.dropout = nn.Dropout(config.attention_probs_dropout_prob)

  def _relative_vectors(self, distances):
    """Those added to key j, and to value j, as query i sees them."""
    clip = self.structure["relative_clip"]
    rows = distances.clamp(-clip, clip) + clip if clip else distances
    if self.structure["relative"] == "learned":
      return self.key_distances(rows), self.value_distances(rows)
    least = int(rows.min())
    table = _sinusoid(torch.arange(least, int(rows.max()) + 1, device=rows.device), self.heads[1])
    vectors = table.to(self.query.weight.dtype)[rows - least]
    return vectors, vectors

  def _disentangled_scores(self, query, key, distances, table):
    """DeBERTa's: queries with the keys of their distances, and keys with the queries of theirs."""
    buckets = torch.tensor(self.structure["distance_rows"], device=distances.device)
    longest = len(buckets) // 2
    rows = buckets[longest - distances.clamp(-longest, longest)].expand(
      len(key), key.shape[2], -1, -1
    )
    queries, keys = (f(table).unflatten(-1, self.heads) for f in (self.query, self.key))
    of_queries = torch.einsum("bihk,rhk->bhir", query, keys).gather(3, rows)
    return of_queries + torch.einsum("bjhk,rhk->bhrj", key, queries).gather(2, rows)

  def forward(self, x, positions, distances, visible, table, prefix):
    """`table` holds what all layers share about distances, if anything."""
    query, key, value = (f(x).unflatten(-1, self.heads) for f in (self.query, self.key, self.value))
    if self.structure["rotary"]:
      base = self.structure["rotary_base" if self.window is None else "window_rotary_base"]
      query, key = _rotated(query, positions, base), _rotated(key, positions, base)
    if prefix is not None:
      prefix = prefix.unflatten(-1, self.heads).expand(len(x), -1, -1, -1, -1)
      key, value = torch.cat([prefix[:, :, 0], key], 1), torch.cat([prefix[:, :, 1], value], 1)
    scores = torch.einsum("bihk,bjhk->bhij", query, key)
    has_vectors = self.structure["relative"] in ("sinusoid", "learned")
    if has_vectors:
      for_keys, for_values = self._relative_vectors(distances)
      scores = scores + torch.einsum("bihk,ijk->bhij", query, for_keys)
    if self.structure["relative"] == "disentangled":
      scores = (scores + self._disentangled_scores(query, key, distances, table)) * 3**-0.5
    biases = table if self.structure["relative"] == "bucketed" else 0
    if self.window is not None:
      visible = visible & (distances.abs() <= self.window)
    scores = (scores.float() * self.heads[1] ** -0.5 + biases).masked_fill(~visible, -1e30)
    weights = self.dropout(scores.softmax(-1) * visible).to(x.dtype)
    mixed = torch.einsum("bhij,bjhk->bihk", weights, value)
    if has_vectors:
      mixed = mixed + torch.einsum("bhij,ijk->bihk", weights, for_values)
    return mixed.flatten(-2)


class Residual(nn.Module):
  """A sublayer's last map, and its norm, which stands before the sublayer or after the sum."""

  def __init__(self, config, inputs, has_norm=True):
    super().__init__()
    self.is_pre_norm = config.structure["norm"] == "pre"
    self.dense = _linear(config, inputs, config.hidden_size)
    self.LayerNorm = _norm(config, config.hidden_size) if has_norm else nn.Identity()
    self.dropout = nn.Dropout(config.hidden_dropout_prob)

  def forward(self, x, sublayer):
    if self.is_pre_norm:
      return x + self.dropout(self.dense(sublayer(self.LayerNorm(x))))
    return self.LayerNorm(x + self.dropout(self.dense(sublayer(x))))


class Intermediate(nn.Module):
  def __init__(self, config):
    super().__init__()
    sizes = config.hidden_size, config.intermediate_size
    self.dense, self.activation = _linear(config, *sizes), ACT2FN[config.hidden_act]
    self.gate = _linear(config, *sizes) if config.structure["mlp"] == "gated" else None

  def forward(self, x, from_entities=0):
    hidden = self.activation(self.dense(x) + from_entities)
    return hidden if self.gate is None else hidden * self.gate(x)


class Layer(nn.Module):
  def __init__(self, config, number):
    super().__init__()
    has_norm = number > 0 or config.structure["norm"] == "post"  # The embeddings end in one.
    attention = SelfAttention(config, config.structure["windows"][number])
    residual = Residual(config, config.hidden_size, has_norm)
    self.attention = nn.ModuleDict({"self": attention, "output": residual})
    self.intermediate = Intermediate(config)
    self.output = Residual(config, config.intermediate_size)

  def attend(self, x, *inputs):
    return self.attention["output"](x, lambda source: self.attention["self"](source, *inputs))

  def forward(self, x, entities, *inputs):
    return self.output(self.attend(x, *inputs), self.intermediate), entities


class FusingLayer(Layer):
  """ERNIE's: the MLP also reads and writes the entities, each of which lies on one token."""

  def __init__(self, config, number):
    super().__init__(config, number)
    own, entities = copy.copy(config), config.structure["entities"]
    own.structure = config.structure | _ENTITY_BLOCK
    own.hidden_size, own.num_attention_heads = entities["width"], entities["num_heads"]
    if number >= entities["first_attending"]:
      self.attention["self_ent"] = SelfAttention(own, None)
      self.attention["output_ent"] = Residual(own, own.hidden_size)
    self.intermediate.dense_ent = nn.Linear(own.hidden_size, config.intermediate_size)
    self.output.dense_ent = nn.Linear(config.intermediate_size, own.hidden_size)
    self.output.LayerNorm_ent = _norm(own, own.hidden_size)

  def forward(self, x, entities, *inputs):
    x, (states, is_filled), mlp = self.attend(x, *inputs), entities, self.output
    if "self_ent" in self.attention:
      among = None, None, is_filled[:, None, None], None, None
      states = self.attention["output_ent"](states, lambda y: self.attention["self_ent"](y, *among))
    from_entities = self.intermediate.dense_ent(states * is_filled[..., None])
    hidden = self.intermediate(mlp.LayerNorm(x) if mlp.is_pre_norm else x, from_entities)
    states = mlp.LayerNorm_ent(states + mlp.dropout(mlp.dense_ent(hidden)))
    return mlp(x, lambda _: hidden), (states, is_filled)


class Convolution(nn.Module):
  """Of the embeddings, which DeBERTa-v2 adds to the first layer's output."""

  def __init__(self, config):
    super().__init__()
    width = config.hidden_size
    self.conv = nn.Conv1d(width, width, config.structure["convolution"], padding="same")
    self.activation, self.LayerNorm = ACT2FN[config.hidden_act], _norm(config, width)
    self.dropout = nn.Dropout(config.hidden_dropout_prob)

  def forward(self, x, embeddings, is_real):
    mixed = self.conv((embeddings * is_real[..., None]).mT).mT
    return self.LayerNorm(x + self.activation(self.dropout(mixed)))


class PlmxPreTrainedModel(PreTrainedModel):
  config_class = PlmxConfig
  base_model_prefix = MODEL_TYPE


class PlmxModel(PlmxPreTrainedModel):
  def __init__(self, config, add_pooling_layer=True):
    super().__init__(config)
    structure, width, depth = config.structure, config.hidden_size, config.num_hidden_layers
    self.embeddings = Embeddings(config)
    self.embeddings_project = nn.Identity()
    if structure["embedding_size"] != width:
      self.embeddings_project = nn.Linear(structure["embedding_size"], width)
    plain = structure["entities"]["first_fusing"] if structure["entities"] else depth
    layers = ((Layer if n < plain else FusingLayer)(config, n) for n in range(depth))
    self.encoder = nn.ModuleDict({"layer": nn.ModuleList(layers)})
    if structure["relative"] == "disentangled":
      self.encoder["rel_embeddings"] = nn.Embedding(2 * structure["distance_buckets"], width)
      self.encoder["LayerNorm"] = _norm(config, width)
    if structure["convolution"]:
      self.encoder["conv"] = Convolution(config)
    self.final_norm = _norm(config, width) if structure["norm"] == "pre" else nn.Identity()
    if structure["relative"] == "bucketed":
      self.distance_biases = nn.Embedding(2 * len(_BUCKET_STARTS) + 2, config.num_attention_heads)
    if structure["prompts"]:
      entries = {"deep": 2 * depth, "shared": 2, "input": 1}[structure["prompts"]]
      table = nn.Embedding(structure["prompt_length"], entries * width)
      self.prefix_encoder = nn.ModuleDict({"embedding": table})
    self.pooler = nn.ModuleDict({"dense": nn.Linear(width, width)}) if add_pooling_layer else None
    self.post_init()

  def get_input_embeddings(self):
    return self.embeddings.word_embeddings

  def set_input_embeddings(self, value):
    self.embeddings.word_embeddings = value

  def _positions(self, input_ids):
    """They follow any prompts. A table with an offset has a row for padding, which is -1 here."""
    first = self.config.structure["prompt_length"]
    if not self.config.structure["position_offset"]:
      return torch.arange(input_ids.shape[1], device=input_ids.device).expand_as(input_ids) + first
    is_real = input_ids != self.config.pad_token_id
    return (is_real.cumsum(1) + first) * is_real - 1

  def _distance_table(self, distances):
    if self.config.structure["relative"] == "disentangled":
      return self.encoder["LayerNorm"](self.encoder["rel_embeddings"].weight)
    if self.config.structure["relative"] != "bucketed":
      return None
    starts = torch.tensor(_BUCKET_STARTS, device=distances.device)
    buckets = torch.bucketize(distances.abs(), starts, right=True)
    return self.distance_biases(buckets + (len(starts) + 1) * (distances > 0)).permute(2, 0, 1)

  def _entities(self, x, mask, options):
    """Their states and places. The class token has an empty one, to read the others through."""
    if not (entities := self.config.structure["entities"]):
      return None
    states, is_filled = x.new_zeros(*mask.shape, entities["width"]), torch.zeros_like(mask).bool()
    if options.get("entity_mask") is not None:
      is_filled = (options["entity_mask"] * mask) > 0
      is_filled[:, 0] = False
      states = options["entity_vectors"].to(x.dtype) * is_filled[..., None]
    first = torch.arange(mask.shape[1], device=x.device) == 0
    before = x.shape[1] - mask.shape[1], 0
    return functional.pad(states, (0, 0, *before)), functional.pad(is_filled | first, before)

  def forward(self, input_ids, attention_mask=None, token_type_ids=None, **options):
    """A mention's first token has a 1 in `entity_mask`, and its entity in `entity_vectors`."""
    structure, (rows, length) = self.config.structure, input_ids.shape
    count, layers = structure["prompt_length"], self.encoder["layer"]
    width = self.config.hidden_size
    mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
    types = torch.zeros_like(input_ids) if token_type_ids is None else token_type_ids
    x, positions = self.embeddings.word_embeddings(input_ids), self._positions(input_ids)
    places = torch.arange(count + length, device=x.device)

    prefixes = [None] * len(layers)
    if structure["prompts"] == "input":
      x = torch.cat([self.prefix_encoder["embedding"].weight.expand(rows, -1, -1), x], 1)
      positions = torch.cat([places[:count].expand(rows, -1), positions], 1)
      types = functional.pad(types, (count, 0))
    elif structure["prompts"]:  # A key and a value for each layer, or one pair for all.
      pairs = self.prefix_encoder["embedding"].weight.unflatten(1, (-1, 2, width))
      prefixes = [pairs[:, n % pairs.shape[1]] for n in range(len(layers))]
    distances = places - places[-x.shape[1] :, None]
    visible = functional.pad(mask, (count, 0), value=1).bool()[:, None, None]
    table, entities = self._distance_table(distances), self._entities(x, mask, options)

    states = [self.embeddings_project(self.embeddings(x, types, positions))]
    for layer, prefix in zip(layers, prefixes, strict=True):
      x, entities = layer(states[-1], entities, positions, distances, visible, table, prefix)
      if "conv" in self.encoder and len(states) == 1:
        x = self.encoder["conv"](x, states[0], visible[:, 0, 0, -x.shape[1] :])
      states.append(x)
    states[-1] = self.final_norm(states[-1])
    states = tuple(each[:, -length:] for each in states)
    wants_all = options.get("output_hidden_states") or self.config.output_hidden_states
    pooled = None
    if self.pooler is not None:
      activation = _POOLER_ACTIVATIONS.get(structure["head_layout"], torch.tanh)
      pooled = activation(self.pooler["dense"](_class_states(self.config, states[-1], mask)))
    result = outputs.BaseModelOutputWithPooling(states[-1], pooled, states if wants_all else None)
    return result.to_tuple() if options.get("return_dict") is False else result


def _class_states(config, states, mask):
  """At a row's first token that is no padding, or at its last."""
  places = torch.arange(1, mask.shape[1] + 1, device=mask.device)
  at = (mask if config.structure["class_token_is_first"] else mask * places).long().argmax(1)
  return states[torch.arange(len(states), device=mask.device), at]


class Transform(nn.Module):
  def __init__(self, config):
    super().__init__()
    width = config.structure["embedding_size"]
    self.dense = _linear(config, config.hidden_size, width)
    self.activation, self.LayerNorm = ACT2FN[config.hidden_act], _norm(config, width)

  def forward(self, x):
    return self.LayerNorm(self.activation(self.dense(x)))


class _Headed(PlmxPreTrainedModel):
  """The encoder, and the transform with which a vocabulary's head or any ModernBERT head begins."""

  def __init__(self, config, pools=False, transforms=False):
    super().__init__(config)
    transforms = transforms or config.structure["head_layout"] not in _POOLER_ACTIVATIONS
    self.add_module(MODEL_TYPE, PlmxModel(config, add_pooling_layer=pools and not transforms))
    predictions = nn.ModuleDict({"transform": Transform(config) if transforms else nn.Identity()})
    self.cls = nn.ModuleDict({"predictions": predictions})
    self.width = config.structure["embedding_size"] if transforms else config.hidden_size
    self.dropout = nn.Dropout(config.hidden_dropout_prob)

  def encode(self, input_ids, mask, token_type_ids, options):
    entities = {name: options.get(name) for name in _ENTITY_INPUTS}
    return self.base_model(input_ids, mask, token_type_ids, **entities)

  def token_features(self, *inputs):
    return self.cls["predictions"]["transform"](self.encode(*inputs).last_hidden_state)

  def text_features(self, input_ids, mask, token_type_ids, options):
    mask = torch.ones_like(input_ids) if mask is None else mask
    encoded = self.encode(input_ids, mask, token_type_ids, options)
    summary, states = encoded.pooler_output, encoded.last_hidden_state
    if self.config.structure["head_layout"] == "modernbert":
      summary = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    elif summary is None:
      summary = _class_states(self.config, states, mask)
    return self.dropout(self.cls["predictions"]["transform"](summary))


def _cross_entropy(logits, labels):
  return None if labels is None else functional.cross_entropy(logits.flatten(0, -2), labels.ravel())


class PlmxForMaskedLM(_Headed):
  def __init__(self, config):
    super().__init__(config, transforms=True)
    self.cls["predictions"].bias = nn.Parameter(torch.zeros(config.vocab_size))
    self.post_init()

  def forward(self, input_ids, attention_mask=None, token_type_ids=None, labels=None, **options):
    features = self.token_features(input_ids, attention_mask, token_type_ids, options)
    table = self.base_model.embeddings.word_embeddings.weight
    logits = functional.linear(features, table, self.cls["predictions"].bias)
    return outputs.MaskedLMOutput(_cross_entropy(logits, labels), logits)


class PlmxForSequenceClassification(_Headed):
  def __init__(self, config):
    super().__init__(config, pools=True)
    self.classifier = nn.Linear(self.width, config.num_labels)
    self.post_init()

  def forward(self, input_ids, attention_mask=None, token_type_ids=None, labels=None, **options):
    logits = self.classifier(self.text_features(input_ids, attention_mask, token_type_ids, options))
    if labels is None:
      loss = None
    elif self.config.problem_type == "regression" or self.config.num_labels == 1:
      loss = functional.mse_loss(logits, labels.view_as(logits).to(logits.dtype))
    elif labels.shape == logits.shape:
      loss = functional.binary_cross_entropy_with_logits(logits, labels.to(logits.dtype))
    else:
      loss = _cross_entropy(logits, labels)
    return outputs.SequenceClassifierOutput(loss, logits)


class PlmxForMultipleChoice(_Headed):
  def __init__(self, config):
    super().__init__(config, pools=True)
    self.classifier = nn.Linear(self.width, 1)
    self.post_init()

  def forward(self, input_ids, attention_mask=None, token_type_ids=None, labels=None, **options):
    def flat(x):
      return x if x is None else x.flatten(0, 1)

    entities = {name: flat(options.get(name)) for name in _ENTITY_INPUTS}
    features = self.text_features(*map(flat, (input_ids, attention_mask, token_type_ids)), entities)
    logits = self.classifier(features).view(input_ids.shape[:2])
    return outputs.MultipleChoiceModelOutput(_cross_entropy(logits, labels), logits)


class PlmxForTokenClassification(_Headed):
  def __init__(self, config):
    super().__init__(config)
    self.classifier = nn.Linear(self.width, config.num_labels)
    self.post_init()

  def forward(self, input_ids, attention_mask=None, token_type_ids=None, labels=None, **options):
    features = self.token_features(input_ids, attention_mask, token_type_ids, options)
    logits = self.classifier(self.dropout(features))
    return outputs.TokenClassifierOutput(_cross_entropy(logits, labels), logits)


class PlmxForQuestionAnswering(_Headed):
  def __init__(self, config):
    super().__init__(config)
    self.qa_outputs = nn.Linear(self.width, 2)
    self.post_init()

  def forward(
    self,
    input_ids,
    attention_mask=None,
    token_type_ids=None,
    start_positions=None,
    end_positions=None,
    **options,
  ):
    features = self.token_features(input_ids, attention_mask, token_type_ids, options)
    starts, ends = self.qa_outputs(features).unbind(-1)
    loss = None
    if start_positions is not None:
      loss = (_cross_entropy(starts, start_positions) + _cross_entropy(ends, end_positions)) / 2
    return outputs.QuestionAnsweringModelOutput(loss, starts, ends)
