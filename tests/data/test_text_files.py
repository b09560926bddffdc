import bz2
import gzip
import io
import lzma
import zipfile

import numpy as np
import pyarrow
import pytest

import plmx
from plmx.data.text_files import read_lines

# Model-written.
WESTERN = ["“Café” costs €3 — naïve, isn’t it?", "", "Ärger über das señor"]
CHINESE = ["今天的天气很好，我们一起去公园散步。", "", "他说这是一个好主意。"]


def zstd(content):
  return pyarrow.compress(content, "zstd", asbytes=True)


def lines_of(tmp_path, content, **options):
  (tmp_path / "input").write_bytes(content)
  return list(read_lines(tmp_path / "input", **options))


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
  "lines, encoding",
  [
    *((WESTERN, name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252")),
    *((CHINESE, name) for name in ("utf-8", "utf-16", "utf-16-le", "utf-32", "gb18030")),
  ],
)
def test_text_is_read_however_it_was_saved(tmp_path, lines, encoding, ending):
  assert lines_of(tmp_path, gzip.compress(ending.join(lines).encode(encoding))) == lines


@pytest.mark.parametrize("encoding", ["utf-8", "gb18030"])
@pytest.mark.parametrize("shift", [1, 3])  # A read ends inside a character; inside a CRLF.
def test_the_encoding_may_first_show_far_into_a_file(tmp_path, encoding, shift):
  lines = ["a" * (2**20 - 4 + shift), *CHINESE]
  assert lines_of(tmp_path, "\r\n".join(lines).encode(encoding)) == lines


def test_joined_files_lose_every_byte_order_mark(tmp_path):
  assert lines_of(tmp_path, "a\n".encode("utf-8-sig") * 2) == ["a", "a"]


@pytest.mark.parametrize(
  "text, encoding",
  [
    ("Сегодня хорошая погода, и мы идём гулять в парк.", "cp1251"),
    ("Dzisiaj była ładna pogoda, więc poszliśmy na spacer.", "cp1250"),
    ("今天的天氣很好，我們一起去公園散步。", "big5"),
    ("今日は天気がいいので、公園へ散歩に行きます。", "shift_jis"),
    ("오늘은 날씨가 좋아서 공원에 산책하러 갑니다.", "euc_kr"),
    ("Le café est très agréable, même en été.", "mac_roman"),
  ],
)
def test_other_encodings_are_refused_until_they_are_named(tmp_path, text, encoding):
  content = f"first\n{text}".encode(encoding)
  with pytest.raises(plmx.Error, match="input, line 2: the text is not UTF-8"):
    lines_of(tmp_path, content)
  assert lines_of(tmp_path, content, encoding=encoding) == ["first", text]


def test_one_bad_byte_does_not_turn_utf8_into_something_else(tmp_path):
  with pytest.raises(plmx.Error, match="line 4: the text is not UTF-8"):
    lines_of(tmp_path, "\n".join(WESTERN).encode() + b"\ncaf\xe9")


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lzma.compress, zstd])
def test_an_archive_is_read_whole_or_refused(tmp_path, pack):
  lines = [str(n) for n in np.random.default_rng(0).integers(10**9, size=9000)]
  packed = pack("\n".join(lines).encode() + b"\n")
  assert lines_of(tmp_path, packed * 2) == lines * 2
  with pytest.raises(plmx.Error, match="input cannot be read past line"):
    lines_of(tmp_path, packed[:-20])
  with pytest.raises(plmx.Error, match="input cannot be read past line"):
    lines_of(tmp_path, packed + b"?" + packed[1:])


def test_what_is_not_text_is_named(tmp_path):
  archive = io.BytesIO()
  with zipfile.ZipFile(archive, "w") as file:
    file.writestr("a.txt", "text")
  noise = np.random.default_rng(0).bytes(5000)
  small_numbers = np.arange(3000, dtype="<u2").tobytes()
  for content, words in [(archive.getvalue(), "zip"), (noise, "binary"), (small_numbers, "binary")]:
    with pytest.raises(plmx.Error, match=f"input is.* {words}"):
      lines_of(tmp_path, content)
