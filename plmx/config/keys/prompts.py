"""The keys of PromCSE's soft prompts. A model that has prompts brings them."""

from plmx.config.setting import Setting, at_least, one_of

SETTINGS = {
  "model.prompts.layout": Setting(
    str,
    "off",
    "`deep` gives each layer its own keys and values, `shared` gives all the same ones, and "
    "`input` puts vectors before the words.",
    one_of("off", "deep", "shared", "input"),
  ),
  "model.prompts.length": Setting(int, 16, "How many positions the prompts take.", at_least(1)),
}
