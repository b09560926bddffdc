"""The keys of pretraining, and those of LinkBERT's pairs and XLNet's objective."""

from plmx.config.setting import FRACTION, POSITIVE, SHARE, Setting, at_least, one_of

SETTINGS = {
  "task.objective": Setting(
    str,
    "masked",
    "How the chosen tokens are predicted: `masked`, XLNet's `permutation` or ELECTRA's `replaced`.",
    is_code=True,
  ),
  "task.pair_loss": Setting(
    bool, True, "False keeps the pairs but does not learn their class: LinkBERT's `no DRP`."
  ),
  "data.masking": Setting(
    object,
    "token",
    "Which tokens are predicted: `token`, `whole_word`, `span`, `entity`, or your own function.",
    is_code=True,
  ),
  "data.mask_rate": Setting(
    float,
    0.15,
    "The share predicted; XLNet's 1/K. `masked` hides 80% of them and replaces 10%.",
    SHARE,
  ),
  "data.eval_mask_rate": Setting(
    float,
    0.15,
    "For `masked`: the share predicted in held-out rows, so that all recipes have one measure.",
    SHARE,
    may_change=True,
  ),
  "data.max_predictions": Setting(
    int, None, "The most predictions in a row. Unset: the rate times the length.", at_least(1)
  ),
  "data.pairs": Setting(
    object,
    "next_sentence",
    "`next_sentence`, `linked`, or `none` for one segment a row.",
    is_code=True,
  ),
  "data.check_pairs": Setting(
    bool,
    True,
    "Refuse pairs whose labels are over 80% one class, or under 1% another.",
    in_version_1=False,
  ),
  "data.short_rate": Setting(
    float, 0.1, "The share of pairs cut to a random shorter length.", FRACTION
  ),
  "data.eval_fraction": Setting(
    float, 0.05, "The share of documents held out: at least 2 of them, and at most 2,000.", SHARE
  ),
  "data.eval_rows": Setting(int, 2048, "The most held-out rows in an evaluation.", at_least(1)),
}


RAMPS = {
  "data.first_batch_size": Setting(
    int, None, "The first steps' rows, which double until they reach `batch_size`.", at_least(1)
  ),
  "data.growth_steps": Setting(int, 0, "The steps that this takes.", at_least(0)),
  "data.first_mask_rate": Setting(
    float, None, "The first step's mask rate, which moves linearly to `data.mask_rate`.", SHARE
  ),
  "data.mask_steps": Setting(int, 0, "The steps that this takes.", at_least(0)),
}

ELECTRA = {
  "task.generator_width": Setting(
    float, 0.25, "The generator's heads and width, as a share of the encoder's.", POSITIVE
  ),
  "task.generator_depth": Setting(float, 1.0, "The same for its layers.", POSITIVE),
  "task.detection_weight": Setting(
    float, 50.0, "Of the encoder's loss, where the generator's has the weight 1.", POSITIVE
  ),
}

LINKBERT = {
  "data.link_graph": Setting(
    str,
    "corpus",
    "For `linked`: the corpus's hyperlinks or citations, each document's 5 nearest by TF-IDF, or "
    "random links as a control.",
    one_of("corpus", "tfidf", "random"),
  ),
  "data.link_exact": Setting(
    bool,
    False,
    "For `tfidf`: compare every two documents even among more than 10,000, which takes far longer.",
    in_version_1=True,
  ),
  "data.link_diversity": Setting(
    bool, True, "For `linked`: draw a target with odds of 1 / its in-degree, and not evenly."
  ),
  "data.link_scope": Setting(
    str,
    "segment",
    "For `linked`: prefer the links anchored in segment A, or take any of its document's.",
    one_of("segment", "document"),
  ),
  "data.link_thirds": Setting(
    bool,
    True,
    "For `linked`: if a third of the rows or more have links, they make up for those without.",
  ),
  "data.link_cap": Setting(
    bool, False, "For `linked`: B is no longer than A's real continuation. For short documents."
  ),
}

XLNET = {
  "data.reuse_len": Setting(
    int,
    None,
    "For `permutation`: the tokens that a row hands to memory, and moves on by. Unset: half a row.",
    at_least(1),
  ),
  "data.memory_len": Setting(
    int, None, "For `permutation`: tokens of memory; 0 is none. Unset: 3/4 of a row.", at_least(0)
  ),
  "data.permutation_len": Setting(
    int,
    None,
    "For `permutation`: the block within which the order is drawn. Unset: the shorter of the "
    "reused part and the rest.",
    at_least(1),
  ),
  "data.bidirectional": Setting(
    bool, True, "For `permutation`: half of the rows read their text backwards."
  ),
}
