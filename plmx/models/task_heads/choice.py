"""Multiple choice: each choice is a row, and gets one logit from a sequence head without labels."""

from plmx.models.task_heads import sequence

Model = sequence.Model
