"""The keys of TransE. Its `data.path` is a folder of triples, or one file of them."""

from plmx.config.setting import BELOW_ONE, POSITIVE, Rule, Setting, at_least, one_of

SETTINGS = {
  "model.width": Setting(int, 100, "Numbers in each entity's and relation's vector.", at_least(1)),
  "model.distance": Setting(str, "l2", "The norm of head + relation - tail.", one_of("l1", "l2")),
  "model.unit_length": Setting(bool, False, "Scale the three vectors to length 1 before that."),
  "model.inverses": Setting(bool, True, "Give each relation a second vector, to find heads with."),
  "model.vector_dropout": Setting(float, 0.0, "Dropout on a triple's own vectors.", BELOW_ONE),
  "task.loss": Setting(
    str,
    "softmax",
    "Cross-entropy over negatives that a step shares, or the margin loss over a triple's own.",
    one_of("softmax", "margin"),
  ),
  "task.margin": Setting(float, 5.0, "For the margin loss.", POSITIVE),
  "task.negatives": Setting(int, 256, "Entities drawn against each triple.", at_least(1)),
  "task.candidates": Setting(
    int,
    50_000,
    "In a graph with more entities, ranks are among a seeded sample of this many.",
    at_least(1),
  ),
  "data.leave_out": Setting(
    tuple,
    None,
    "Relation task files. A triple between the two entities of an example would give its answer "
    "away, and is not trained on.",
    Rule(lambda paths: all(isinstance(path, str) for path in paths), "a list of files"),
    may_change=True,
  ),
}
