"""The keys that start a text encoder from another model's weights."""

from plmx.config.setting import Setting

SETTINGS = {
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
