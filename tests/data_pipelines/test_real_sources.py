"""The expected counts were taken from the files by other tools."""

import bz2
import re
from xml.etree import ElementTree

import pytest

from tests import support
from tests.data_pipelines.reading import read

DUMP = "mediawiki/enwiki-latest-pages-articles1.xml-p000000010p000030302-shortened.bz2"


@pytest.mark.parametrize(
  "name, documents, links",
  [
    ("pubmed/pubmed26n1334.xml.gz", 27, 286),
    ("pubmed/pubmed26n1335.xml.gz", 29, 1060),  # And 3 from the record that has no abstract.
    ("pubmed/medline16n0902.xml.gz", 526, 3547),
    ("pubmed/cystic-fibrosis-citations.jsonl.xz", 1215, 2868),
    ("pmc", 4, 173),
    ("mediawiki/enwiki-wikiextractor-wiki_00.xz", 37, 0),
  ],
)
def test_documents_and_links_are_all_found(real_data, name, documents, links):
  found = read(real_data / "corpora" / name)
  assert (len(found), sum(len(document.links) for document in found)) == (documents, links)


@pytest.fixture(scope="module")
def pages(real_data):
  return read(real_data / "corpora" / DUMP, *(real_data / "corpora/mediawiki").glob("*.xml.bz2"))


def test_no_markup_is_left(pages):
  markup = re.compile(
    r"\[\[|\]\]|\{\{|\}\}|\{\||\|\}|''|==|-\{|</?[a-z]+[ />]|<!--|&#?\w+;|https?://|thumb\||\dpx"
    r"|(File|Image|Category):|__[A-Z]|^[*#:;|!]|[\0-\t]",
    re.M,
  )
  assert len(pages) == 105 + 5 + 1 and sum(len(page.text) for page in pages) > 2_400_000
  assert [(page.id, found[0]) for page in pages for found in markup.finditer(page.text)] == []


def test_each_mention_cuts_out_an_anchor_that_mwparserfromhell_sees(real_data, pages):
  parser, by_title = support.need("mwparserfromhell"), {page.title: page for page in pages}
  with bz2.open(real_data / "corpora" / DUMP) as file:
    elements = ElementTree.parse(file).findall("{*}page")
  mentions = unlike = 0
  for element in [e for e in elements if e.findtext("{*}title") in by_title][::8]:
    page = by_title[element.findtext("{*}title")]
    anchors = {}
    for link in parser.parse(element.findtext(".//{*}text")).filter_wikilinks():
      target = "_".join(link.title.strip_code().lstrip(":").partition("#")[0].split()).lower()
      anchors.setdefault(target, []).append(
        " ".join((link.text or link.title).strip_code().split())
      )
    for start, end, entity in page.mentions:
      labels = "|".join(map(re.escape, anchors[entity.lower()]))
      unlike += not re.fullmatch(f"({labels})[a-z]*", page.text[start:end])
      mentions += 1
  assert mentions > 2000 and unlike == 0
