"""The keys of PromCSE: sentence embeddings by contrastive learning, and soft prompts."""

from plmx.config.setting import POSITIVE, Setting, at_least, one_of

POOLINGS = ("cls", "pooler", "mean", "first_last_mean", "embedding_last_mean")

CONTRASTIVE = {
  "data.views": Setting(
    str,
    "columns",
    "What belongs together: a file's `columns`; or in a corpus each of its `sentences` with "
    "itself, `titles` with their texts, or the two documents of `links`.",
    one_of("columns", "sentences", "titles", "links"),
  ),
  "data.negatives": Setting(
    int,
    7,
    "The most hard negatives in a row. A query's positives take its negatives in turn.",
    at_least(1),
    in_version_1=1,
  ),
  "data.rows_at_once": Setting(
    int,
    65536,
    "A corpus with more sentences, titles or links is read in random parts of at most this many. "
    "0 reads all before the first step.",
    at_least(0),
    in_version_1=0,
  ),
  "task.query_prompt": Setting(
    str, None, "Words to put before each query, such as `query: `. Unset: those of `init_from`."
  ),
  "task.document_prompt": Setting(str, None, "The same for each document."),
  "task.train_encoder": Setting(
    bool, None, "Whether the encoder's own weights learn. Unset: only if it has no prompts."
  ),
  "task.pooling": Setting(
    str,
    None,
    "The model's embedding. Unset: that of `init_from` if it is an embedder, or else `cls` for "
    "single sentences and `pooler` for pairs.",
    one_of(*POOLINGS),
  ),
  "task.dense_for_cls": Setting(
    bool,
    None,
    "Whether `cls` trains through a dense layer, which it then drops, as in SimCSE. Unset: it "
    "does, unless `init_from` embeds with `cls` already and has no such layer.",
  ),
  "task.max_length": Setting(
    int,
    None,
    "Where the trained model cuts a text that it embeds. Unset: where `init_from` does.",
    at_least(4),
  ),
  "task.temperature": Setting(float, 0.05, "Cosines are divided by this.", POSITIVE),
  "task.hinge_weight": Setting(
    float, 0.0, "Weight of the energy-based hinge loss, which needs triplets.", at_least(0)
  ),
  "task.hinge_margin": Setting(
    float, 0.2, "By how much a positive's cosine should beat every negative's.", at_least(0)
  ),
  "task.hard_negative_weight": Setting(
    float, 0.0, "Added to the logit of an anchor's own negatives."
  ),
  "task.scores_weight": Setting(
    float,
    1.0,
    "Weight of the loss on a teacher's scores, if the file has them.",
    at_least(0),
    in_version_1=0.0,
  ),
  "task.matryoshka": Setting(
    tuple, None, "Widths, such as `(64, 128)`, to which a vector may be cut and still work."
  ),
}


PROMPTS = {
  "model.prompts.layout": Setting(
    str,
    "off",
    "`deep` gives each layer its own keys and values, `shared` gives all the same ones, and "
    "`input` puts vectors before the words.",
    one_of("off", "deep", "shared", "input"),
  ),
  "model.prompts.length": Setting(int, 16, "How many positions the prompts take.", at_least(1)),
}
