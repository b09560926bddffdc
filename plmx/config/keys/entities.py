"""The keys of ERNIE's entity stream. A model that has one brings its sizes, vectors and linker."""

from plmx.config.setting import Setting, at_least, one_of

SETTINGS = {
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
