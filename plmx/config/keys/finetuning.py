"""The keys of fine-tuning."""

from plmx.config.setting import BELOW_ONE, SHARE, Rule, Setting, at_least, one_of

_PART = Rule(lambda value: 0 < value <= 1, "above 0 and at most 1")
FORMATS = ("tsv", "csv", "json", "conll", "parquet", "lines")
UNITS = ("words", "spaces", "characters", "characters_and_spaces", "chinese_words", "given")

SETTINGS = {
  "task.metric": Setting(
    str,
    None,
    "The dev metric that chooses the run's model, or `loss`, or `last` for no choice. Unset: the "
    "kind's first.",
  ),
  "task.benchmark": Setting(
    str, None, "The run's place in an average of `plmx report`, such as `glue/mrpc`."
  ),
  "data.test_path": Setting(
    object, None, "A labelled file that is scored once, by the chosen model.", may_change=True
  ),
  "data.eval_fraction": Setting(
    float, 0.1, "With no dev file, the share of the training file that is held out.", SHARE
  ),
  "data.test_fraction": Setting(
    float, 0.0, "With no test file, the share of the dev examples that become the test.", BELOW_ONE
  ),
  "data.train_fraction": Setting(
    float, 1.0, "The share of the training examples that is used, for few-shot runs.", _PART
  ),
  "data.split_seed": Setting(
    int, 0, "Decides those shares and the distractors, which `seed` leaves alone.", at_least(0)
  ),
  "data.compare_by": Setting(
    str,
    "tokens",
    "What two examples must have in common to count as the same.",
    one_of("tokens", "characters"),
    in_version_1="characters",
  ),
  "data.format": Setting(str, None, "The files' format.", one_of(*FORMATS), may_change=True),
  "data.header": Setting(bool, None, "Whether they have a header row.", may_change=True),
  "data.text_columns": Setting(
    tuple, None, "The one or two columns of text, by name or by number from 1.", may_change=True
  ),
  "data.label_column": Setting(object, None, "The label's column, likewise.", may_change=True),
  "data.labels": Setting(
    tuple, None, "Every label, in the order of the outputs. Unset: the training file's, sorted."
  ),
  "data.batching": Setting(
    str,
    "random",
    "`random` batches, or batches `by_length`, which have less padding but can score lower.",
    one_of("random", "by_length"),
    in_version_1="by_length",
  ),
  "data.buckets": Setting(
    int,
    4,
    "The most lengths that batches are padded to. Each compiles once to train and once to score.",
    at_least(1),
  ),
  "data.window_step": Setting(
    int,
    None,
    "`tag`, `span`: tokens between the starts of windows. Unset: 128, or half a shorter window.",
    at_least(1),
  ),
  "data.window_overlap": Setting(
    int,
    None,
    "Instead, the tokens that neighbouring windows share, up to three quarters of one.",
    at_least(0),
  ),
  "data.units": Setting(
    str,
    None,
    "`tag`: what the model cuts raw text into. Unset: what the words of the training data are.",
    one_of(*UNITS),
    may_change=True,
  ),
  "data.distractors": Setting(
    int, 0, "`span`: put from 1 to this many other passages around each passage.", at_least(0)
  ),
  "task.null_label": Setting(
    object,
    None,
    "`classify`, `relation`: the class that `f1` leaves out. Unset: the negative one of two, or "
    "one that means no relation, if its name says so.",
  ),
  "task.class_weights": Setting(
    str,
    None,
    "What each class's training loss counts for: `balanced`, which is the inverse of its share, or "
    "a list such as `spam=5,scam=2`, in which the others have 1.",
  ),
  "task.standardize": Setting(
    bool,
    True,
    "`regress`: learn in standard deviations from the mean. Outputs stay in the data's units.",
    in_version_1=False,
  ),
  "data.markers": Setting(
    str,
    "tokens",
    "`entity_typing`, `relation`: mark mentions with new tokens, or with the characters of "
    "ERNIE's code.",
    one_of("tokens", "characters"),
  ),
  "task.always_top": Setting(
    bool, False, "`entity_typing`: always give the likeliest type, as FIGER is scored."
  ),
  "task.span_head": Setting(
    str,
    "auto",
    "BERT's `independent` ends, or XLNet's `conditional` ones. `auto` follows the start.",
    one_of("auto", "independent", "conditional"),
  ),
  "task.max_question_tokens": Setting(
    int,
    None,
    "`span`: where a question is cut, if that is before half of a row.",
    at_least(1),
    in_version_1=64,
  ),
  "task.max_answer_tokens": Setting(
    int,
    None,
    "`span`: the longest answer given. Unset: the longest that is trained on, and at least 30, or "
    "64 in Chinese, Korean, Japanese, Thai and the like.",
    at_least(1),
    in_version_1=30,
  ),
  "task.null_threshold": Setting(
    float,
    None,
    "`span`: give no answer if its `null_margin` is above this. Unset: 0 if the data has "
    "unanswerable questions, or else always answer.",
  ),
  "task.answer_rules": Setting(
    str,
    "auto",
    "`span`: how answers are scored. `auto` goes by most of them: `cmrc` for Chinese, `korquad` "
    "for Korean, `characters` for Japanese, Thai and the like, and otherwise `squad`.",
    one_of("auto", "squad", "cmrc", "korquad", "characters"),
  ),
}
