"""The keys that keep what a run scores out of its training data."""

from plmx.config.setting import Setting, one_of

SETTINGS = {
  "data.drop_overlap": Setting(
    bool, True, "Leave out of training whatever is also scored, and count it.", in_version_1=False
  ),
  "data.compare_by": Setting(
    str,
    "tokens",
    "In fine-tuning: what two examples must have in common to count as the same.",
    one_of("tokens", "characters"),
    in_version_1="characters",
  ),
}
