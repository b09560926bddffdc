"""The keys of ERNIE: its entity stream, its pretraining, and TransE for its entity vectors."""

from plmx.config.setting import (
  BELOW_ONE,
  POSITIVE,
  Rule,
  Setting,
  at_least,
  one_of,
)

ENTITIES = {
  "model.entities.layout": Setting(
    str,
    "off",
    "`released` fuses entities from the last layer of the lower half up, as ERNIE's code does, and "
    "`paper` in the upper half.",
    one_of("off", "released", "paper"),
  ),
  "model.entities.width": Setting(
    int, 100, "Width of the entity states. The vectors bring their own.", at_least(1)
  ),
  "model.entities.num_heads": Setting(int, 4, "Heads of the entities' attention.", at_least(1)),
  "model.entities.zero_start": Setting(
    bool, False, "New weights from entities to tokens start at 0, so the model starts as its BERT."
  ),
  "data.entity_vectors": Setting(
    object,
    None,
    "A TransE run or its export, the authors' kg_embed folder, or a text file of ids and numbers.",
    may_change=True,
  ),
  "data.entity_titles": Setting(
    object,
    None,
    "A table from page titles to the vectors' ids, for mentions that name titles.",
    may_change=True,
  ),
  "data.entity_linker": Setting(
    object,
    None,
    "A folder from `plmx anchors`, which finds entities in a task's texts.",
    may_change=True,
  ),
  "data.entity_threshold": Setting(
    float, 0.0, "A scored link in a task file is used if its score is above this."
  ),
  "data.use_entities": Setting(
    bool, True, "False gives the model no entities: the paper's ablation of fine-tuning."
  ),
}

PRETRAINING = {
  "data.min_entities": Setting(
    int,
    5,
    "With entities: a stretch of text with fewer that have a vector makes no row.",
    at_least(0),
  ),
  "data.max_entities": Setting(
    int,
    None,
    "With entities: the most in a row. `entities_cut` counts the rest. Unset: a quarter of "
    "the length.",
    at_least(1),
  ),
  "task.entity_loss": Setting(
    bool, True, "False gives the entities uncorrupted and does not predict them: ERNIE's `no dEA`."
  ),
  "task.entity_candidates": Setting(
    str,
    "batch",
    "An entity is picked from those of the global batch, as in ERNIE's code, or of its row, as "
    "in the paper.",
    one_of("batch", "row"),
  ),
}

TRANSE = {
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
  "optimizer.sparse": Setting(
    bool,
    None,
    "A step updates only the entities that it uses, with their moments and their decay. Unset: "
    "in a graph of over 50,000, unless the optimizer is your own.",
    in_version_1=False,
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
