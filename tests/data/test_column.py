import hashlib

import numpy as np
import pytest

import plmx
from plmx.data import column
from plmx.data.column import ColumnFile, ColumnWriter, LazyColumn

VALUES = np.arange(100_003) // 3 * 2  # Sorted, with repeats and gaps, in 49 blocks.
PER_BLOCK = column.BLOCK_BYTES // 8
BAD = 24 * PER_BLOCK + 849  # The middle, where every binary search looks first.


@pytest.fixture
def open_column(tmp_path):
  writer = ColumnWriter(tmp_path / "x.npy", np.int64)
  for part in np.split(VALUES, [0, 5, PER_BLOCK, 3 * PER_BLOCK + 1]):
    writer.append(part)
  file = ColumnFile(writer.path, **writer.finish(), way_out="Copy it again.")
  (tmp_path / "sums").write_bytes(writer.digest.checksums())
  assert file.sha256 == hashlib.sha256(VALUES.tobytes()).hexdigest()

  def opened(damage=None):
    if damage is not None:
      np.load(file.path, mmap_mode="r+")[BAD] = damage
    return LazyColumn(file, tmp_path / "sums")

  return opened


READS = [
  lambda x: x[BAD],
  lambda x: x[BAD - len(VALUES)],
  lambda x: x[np.array([[3, BAD]], np.uint32)],
  lambda x: x[np.array([-1, BAD - len(VALUES)])],
  lambda x: x[[BAD]],
  lambda x: x[np.arange(len(VALUES))],
  lambda x: x[BAD : BAD + 1],
  lambda x: x[: BAD - 1 : -7],
  lambda x: x[:-1],
  lambda x: x[VALUES > 5],
  lambda x: x[:, None],
  lambda x: np.searchsorted(x, VALUES[BAD], "right"),
  lambda x: np.arange(10**5)[x],
  lambda x: x + 1,
  lambda x: VALUES == x,  # noqa: SIM300
  lambda x: x.max(),
  np.diff,
  list,
]


@pytest.mark.parametrize("read", READS)
def test_every_way_to_read_gives_the_values_or_names_the_damage(open_column, read):
  np.testing.assert_array_equal(read(open_column()), read(VALUES))
  with pytest.raises(plmx.Error, match="x.npy .* block at byte 393,216 .* Copy it again"):
    read(open_column(damage=VALUES[BAD] + 1))


def test_a_read_depends_only_on_its_own_blocks(open_column):
  damaged = open_column(damage=0)
  edges = np.array([0, 24 * PER_BLOCK - 1, 25 * PER_BLOCK, -1])
  np.testing.assert_array_equal(damaged[edges], VALUES[edges])
  np.testing.assert_array_equal(damaged[25 * PER_BLOCK :], VALUES[25 * PER_BLOCK :])
  assert len(damaged[BAD:BAD]) == len(damaged[edges[:0]]) == 0 and damaged.nbytes == VALUES.nbytes
  with pytest.raises(IndexError):
    damaged[len(VALUES)]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("damage", [None, -1, 2**62])
def test_a_search_is_right_or_refused(open_column, side, damage):
  keys, refused = np.arange(-3, VALUES[-1] + 3000, 1111), 0
  searched = open_column(damage)
  for key in [keys, keys[::-1], *keys]:
    try:
      found = np.searchsorted(searched, key, side)
    except plmx.Error:
      refused += 1
    else:
      np.testing.assert_array_equal(found, np.searchsorted(VALUES, key, side))
  assert refused == 0 if damage is None else 0 < refused < len(keys)


def test_damaged_checksums_do_not_blame_the_column(open_column, tmp_path):
  np.memmap(tmp_path / "sums", "<u4", "r+")[0] ^= 1
  with pytest.raises(plmx.Error, match="sums is damaged. Remove it"):
    open_column()[0]
