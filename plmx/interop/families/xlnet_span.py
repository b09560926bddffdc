"""The span head that is XLNet's own."""

import numpy as np

from plmx.interop.families import HeadTable, Link, linear, norm

HEADS = (
  HeadTable(
    model_type="xlnet",
    architecture="XLNetForQuestionAnswering",
    kind="conditional_span",
    task="span",
    links=(
      *linear("start_logits.dense", "start_head"),
      *linear("end_logits.dense_0", "end_hidden"),
      *norm("end_logits.LayerNorm", "end_norm"),
      *linear("end_logits.dense_1", "end_head"),
      *linear("answer_class.dense_0", "null_hidden"),
      Link("answer_class.dense_1.weight", "null_head/kernel", np.transpose, np.transpose),
    ),
  ),
)
