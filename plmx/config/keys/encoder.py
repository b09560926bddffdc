"""The keys of a text encoder."""

from plmx.config.setting import BELOW_ONE, POSITIVE, Setting, at_least, one_of

SETTINGS = {
  "model.encoder": Setting(
    str,
    "bert",
    "`bert`, `nezha`, `xlnet`, or the position baselines `sinusoid` and `learned_relative`. "
    "`auto` is that of `init_from`, or else `bert`.",
  ),
  "model.num_layers": Setting(int, 12, "Transformer layers.", at_least(1)),
  "model.hidden_size": Setting(int, 768, "Width of the hidden states.", at_least(1)),
  "model.num_heads": Setting(int, 12, "Attention heads.", at_least(1)),
  "model.mlp_size": Setting(int, 3072, "Width of the feed-forward layers.", at_least(1)),
  "model.vocab_size": Setting(
    int,
    None,
    "Rows of the word table. Unset: the tokenizer's size. Extra rows are never predicted.",
    at_least(1),
  ),
  "model.max_positions": Setting(int, 512, "Rows of BERT's position table.", at_least(1)),
  "model.position_offset": Setting(
    int, 0, "The first token's row in that table: 2 for RoBERTa.", at_least(0)
  ),
  "model.num_token_types": Setting(int, 2, "Rows of the segment table.", at_least(1)),
  "model.relative_clip": Setting(
    int,
    64,
    "The distance at which relative positions are clipped, as in NEZHA's released code. "
    "0 is the paper's unclipped form.",
    at_least(0),
  ),
  "model.distance_clamp": Setting(
    int, 0, "The distance at which XLNet's positions are clamped; 0 is none.", at_least(0)
  ),
  "model.activation": Setting(
    str, "gelu", "The exact GELU, or its tanh approximation.", one_of("gelu", "gelu_tanh")
  ),
  "model.norm_epsilon": Setting(float, 1e-12, "LayerNorm's epsilon.", POSITIVE),
  "model.init_std": Setting(
    float, 0.02, "Scale of new weights: a normal, truncated except in XLNet.", POSITIVE
  ),
  "model.dropout": Setting(float, 0.1, "Dropout on hidden states.", BELOW_ONE),
  "model.attention_dropout": Setting(float, 0.1, "Dropout on attention probabilities.", BELOW_ONE),
  "model.activation_dropout": Setting(float, 0.0, "Dropout after the GELU.", BELOW_ONE),
  "model.attention": Setting(
    object,
    "auto",
    "`auto`, `fused`, `pallas`, `cudnn`, `xla`, `reference`, or your own function.",
    may_change=True,
    is_code=True,
  ),
  "model.attention_tuning": Setting(
    str,
    "64-4-2-2",
    "A GPU kernel's tile, warps, stages and, for `pallas`, backward loops. `search` times each.",
    may_change=True,
  ),
  "model.row_kernels": Setting(
    str,
    "auto",
    "The form of each sublayer's bias, GELU, dropout, residual sum and LayerNorm.",
    one_of("auto", "fused", "xla"),
    may_change=True,
  ),
  "model.layer_loop": Setting(
    str,
    "auto",
    "`scan` compiles one layer for all; `unrolled` takes longer to compile, and copies less. "
    "`auto` scans on TPUs.",
    one_of("auto", "scan", "unrolled"),
    may_change=True,
  ),
}
