"""The keys of every task that reads text: its encoder, its first weights and its data."""

from plmx.config.setting import (
  BELOW_ONE,
  POSITIVE,
  Rule,
  Setting,
  at_least,
  one_of,
)

ENCODER = {
  "model.encoder": Setting(
    str,
    "bert",
    "`bert`, `nezha`, `xlnet`, `modernbert`, `mpnet`, `deberta`, or the position baselines "
    "`sinusoid` and `learned_relative`. `auto` is that of `init_from`, or else `bert`.",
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
  "model.max_positions": Setting(
    int, 512, "Rows of the position table, or the longest input with rotary positions.", at_least(1)
  ),
  "model.position_offset": Setting(
    int, 0, "The first token's row in that table: 2 for RoBERTa.", at_least(0)
  ),
  "model.num_token_types": Setting(
    int,
    2,
    "Rows of the segment table; 0 is none. ModernBERT and MPNet never have one.",
    at_least(0),
  ),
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
  "model.distance_buckets": Setting(
    int, 256, "DeBERTa's buckets of distances, on either side of a token.", at_least(4)
  ),
  "model.longest_distance": Setting(
    int, 512, "The distance from which all share DeBERTa's last bucket.", at_least(4)
  ),
  "model.convolution": Setting(
    int,
    0,
    "Tokens in the convolution beside DeBERTa's first layer: 3 in v2, and 0 for none, as in v3.",
    Rule(lambda value: value == 0 or (value > 0 and value % 2 == 1), "odd, or 0"),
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
    "The back end for each sublayer's bias, GELU, dropout, residual sum and LayerNorm.",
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

BLOCK = {
  "model.norm": Setting(
    str,
    None,
    "Whether a sublayer's norm comes after its residual sum (BERT), or before it (ModernBERT).",
    one_of("post", "pre"),
  ),
  "model.mlp": Setting(
    str,
    None,
    "`gated` (ModernBERT) multiplies the GELU by a second linear map of the input.",
    one_of("plain", "gated"),
  ),
  "model.biases": Setting(
    bool, None, "Whether the layers' linear maps and norms have biases. ModernBERT's have none."
  ),
  "model.window": Setting(
    int,
    None,
    "How far a token sees to either side in a local layer. BERT's is 0, which makes every layer "
    "global, and ModernBERT's is 64.",
    at_least(0),
  ),
  "model.global_every": Setting(
    int, None, "With a window, every nth layer from the first is global. Unset: 3.", at_least(1)
  ),
  "model.rotary_base": Setting(
    float,
    None,
    "The base of ModernBERT's rotary positions in global layers. Unset: that of `init_from`, or "
    "else 160,000.",
    POSITIVE,
  ),
  "model.window_rotary_base": Setting(
    float, None, "The same in local layers. Unset: 10,000.", POSITIVE
  ),
  "model.head_layout": Setting(
    str,
    None,
    "What stands before a head's last layer. For a text's label, `bert` has a dense layer and tanh "
    "on the class token, `distilbert` the same with ReLU, and `electra` with GELU. `modernbert` "
    "has a dense layer, GELU and a norm in every head, and takes a text's mean; `modernbert_cls` "
    "takes its class token.",
    one_of("bert", "distilbert", "electra", "modernbert", "modernbert_cls"),
  ),
  "model.embedding_size": Setting(
    int,
    None,
    "Width of the embeddings, which a linear map takes to `model.hidden_size`, as in small ELECTRA "
    "models. Unset or 0: that width, with no map.",
    at_least(0),
  ),
}

OWN_MODULES = {
  "model.attention_module": Setting(
    object, None, "Your own Flax module in place of each layer's attention.", is_code=True
  ),
  "model.mlp_module": Setting(object, None, "The same for its MLP.", is_code=True),
  "model.norm_module": Setting(object, None, "The same for every LayerNorm.", is_code=True),
}
BLOCK |= OWN_MODULES
# The `model.*` settings that a saved model needs to be given again.
OWN_CODE = ("attention", *(key.removeprefix("model.") for key in OWN_MODULES))

TEACHER = {
  "task.teacher": Setting(
    object,
    None,
    "A model with the run's vocabulary and head, whose outputs are learned beside the targets. "
    "It brings its tokenizer if nothing else does.",
  ),
  "task.teacher_weight": Setting(
    float, 1.0, "Of that loss, where the targets' has the weight 1.", POSITIVE
  ),
  "task.teacher_temperature": Setting(
    float, 2.0, "Both models' logits are divided by this.", POSITIVE
  ),
}

INIT_FROM = {
  "init_from": Setting(
    object,
    None,
    "Weights to start from: a run folder, an export, or a Hugging Face folder or id. It brings "
    "its sizes and tokenizer, and its encoder too if `model.encoder` is `auto`.",
  ),
  "data.new_words": Setting(
    object,
    None,
    "A text file with a word on each line, to add to the vocabulary of `init_from` or "
    "`data.tokenizer`.",
    may_change=True,
  ),
  "model.summary_dropout": Setting(
    bool,
    False,
    "Whether a sequence head drops out before its pooler too, as RoBERTa's does.",
  ),
}

DATA = {
  "data.path": Setting(
    object,
    None,
    "A prepared corpus, or raw files, which are prepared on first use and cached. "
    "Several, with commas between them, are mixed. Unset: the built-in sample. In "
    "fine-tuning: a task file, a folder of train, dev and test files, or tfds://NAME. In Python, "
    "also a list of texts or records, a data frame or a `datasets.Dataset`.",
    may_change=True,
  ),
  "data.weights": Setting(
    tuple, None, "Each mixed corpus's share of the rows. Unset: in proportion to its tokens."
  ),
  "data.eval_path": Setting(
    object,
    None,
    "The data to evaluate on. Unset: held-out documents, or a seeded share of the task file.",
    may_change=True,
  ),
  "data.encoding": Setting(
    str,
    None,
    "The encoding of the run's text files, such as `cp949` or `gb18030`. A byte-order mark "
    "overrides it. Unset: UTF-8.",
    may_change=True,
  ),
  "data.tokenizer": Setting(
    object,
    None,
    "A vocabulary file, a folder or a Hugging Face id. Unset: the corpus's, or else "
    "one is trained.",
    may_change=True,
  ),
  "data.tokenizer_kind": Setting(
    str,
    "wordpiece",
    "What is trained when raw text has no tokenizer: `wordpiece`, `bpe` or `unigram`.",
    one_of("wordpiece", "bpe", "unigram"),
    may_change=True,
  ),
  "data.pack": Setting(
    bool,
    None,
    "In training, lets short rows share full ones inside the encoder. The losses stay the same. "
    "Unset: in fine-tuning, wherever that is allowed and saves much.",
    may_change=True,
  ),
  "data.seq_len": Setting(
    int,
    128,
    "Tokens in a row, special tokens included. 0 leaves it to the task and to `init_from`.",
    Rule(lambda value: value == 0 or value >= 8, "at least 8, or 0"),
  ),
  "data.drop_overlap": Setting(
    bool, True, "Leave out of training whatever is also scored, and count it.", in_version_1=False
  ),
}
