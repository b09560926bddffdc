"""`python -m plmx.launch.pins FILE` fails if a package has changed since the job was launched."""

import sys
from pathlib import Path

from plmx import log
from plmx.launch.bundle import installed


def main(pins: Path) -> int:
  now, before = installed(), dict(line.split("==") for line in pins.read_text().split())
  changed = [name for name, version in before.items() if now.get(name) != version]
  if changed:
    log.error(
      f"Since the launch, {', '.join(changed[:10])} changed. Launch again to go on with the new "
      f"versions, or install those in {pins}."
    )
  return 2 if changed else 0


if __name__ == "__main__":
  sys.exit(main(Path(sys.argv[1])))
