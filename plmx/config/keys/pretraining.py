"""The keys of pretraining."""

from plmx.config.setting import FRACTION, Rule, Setting, at_least, one_of

_SHARE = Rule(lambda value: 0 < value < 1, "above 0 and below 1")

SETTINGS = {
  "task.objective": Setting(
    str, "masked", "How the chosen tokens are predicted.", one_of("masked")
  ),
  "data.masking": Setting(
    object,
    "token",
    "Which tokens are predicted: `token`, `whole_word`, or your own function.",
    is_code=True,
  ),
  "data.mask_rate": Setting(
    float, 0.15, "The share predicted. Of those, 80% are masked, 10% random and 10% kept.", _SHARE
  ),
  "data.max_predictions": Setting(
    int, None, "The most predictions in a row. Unset: the rate times the length.", at_least(1)
  ),
  "data.pairs": Setting(
    object, "next_sentence", "`next_sentence`, or `none` for one segment a row."
  ),
  "data.short_rate": Setting(
    float, 0.1, "The share of pairs cut to a random shorter length.", FRACTION
  ),
  "data.eval_fraction": Setting(
    float, 0.05, "The share of documents held out: at least 2 of them, and at most 2,000.", _SHARE
  ),
  "data.eval_rows": Setting(int, 2048, "The most held-out rows in an evaluation.", at_least(1)),
}
