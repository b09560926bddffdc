"""Small files under the names that the manual's commands use, mostly cut from real data."""

import bz2
import collections
import gzip
import itertools
import json
import lzma
import re

from plmx.data import hub
from tests import support, tour

TINY_BERT = "google/bert_uncased_L-2_H-128_A-2"
DUMP = "corpora/mediawiki/enwiki-latest-pages-articles1.xml-p000000010p000030302-shortened.bz2"

# Each keeps the first lines of a file.
HEADS = {
  "nli_for_simcse.csv triplets.csv": ("tasks/nli/snli_triplets.csv", 40),
  "sts-dev.csv STSBenchmark/sts-dev.csv": ("tasks/stsb/sts-dev.csv", 20),
  "sts-test.csv": ("tasks/stsb/sts-test.csv", 20),
  "sts_test.csv": ("tasks/cxc/sts_test.head2000.csv", 40),
  "MRPC/train.tsv": ("tasks/glue/MRPC/train.tsv", 40),
  "MRPC/dev.tsv": ("tasks/glue/MRPC/dev.tsv", 9),
  "SST-2/train.tsv": ("tasks/glue/SST-2/train.sample8000.tsv", 40),
  "SST-2/dev.tsv": ("tasks/glue/SST-2/dev.tsv", 9),
  "NCBI-disease/train.tsv ncbi-disease/train.tsv": ("tasks/ncbi-disease/train.tsv", 500),
  "NCBI-disease/devel.tsv ncbi-disease/devel.tsv": ("tasks/ncbi-disease/devel.tsv", 200),
  "train283.txt": ("tasks/peoples-daily-ner/train.head.txt", 3000),
  "dev400.txt": ("tasks/peoples-daily-ner/example.dev", 300),
  "codex-m/train.txt": ("corpora/kg/codex-s/train.txt", 20_000),
  "abstracts.jsonl": ("corpora/pubmed/cystic-fibrosis-citations.jsonl", 100),
}
WHOLE = {
  "enwiki-latest-pages-articles.xml.bz2 wikipedia.xml.bz2": DUMP,
  "pubmed/updatefiles/2.xml.gz": "corpora/pubmed/pubmed26n1335.xml.gz",
}
ALIASES = {
  "CORPUS my_books": "my_text",
  "wikispeedia.jsonl": "pages.jsonl",
  "entities.jsonl": "titles.jsonl",
  "OpenEntity": "open-entity",
}


def _write(folder, names, content):
  for name in names.split():
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def _head(path, count):
  opened = lzma.open if path.suffix == ".xz" else gzip.open
  with opened(path) as file:
    return b"".join(itertools.islice(file, count))


def _json_files(data, folder):
  def load(name):
    return json.loads(lzma.decompress((data / f"tasks/{name}.json.xz").read_bytes()))

  for split in ("train", "dev", "test"):
    _write(
      folder,
      f"open-entity/{split}.json",
      json.dumps(load(f"open-entity/{split}")[: 200 if split == "train" else 20]),
    )
  relations = list(load("fewrel/val_wiki.300per").items())[:3]
  _write(folder, "val_wiki.json", json.dumps({name: rows[:10] for name, rows in relations}))
  articles = load("squad/train-v1.1.44articles")["data"][:3]
  short = [article | {"paragraphs": article["paragraphs"][:1]} for article in articles]
  _write(folder, "train.json", json.dumps({"data": short}))
  questions = _head(data / "tasks/mrqa/SQuAD-dev.sample200.jsonl.gz", 3)
  _write(folder, "dev.jsonl", questions)
  _write(folder, "train/HotpotQA.jsonl.gz dev/HotpotQA.jsonl.gz", gzip.compress(questions))


def _made_up(data, folder):
  """Reviews as CSV, COCO's captions, a BEIR set, and Wikidata's items for the dump's links."""
  rows = [line.split("\t") for line in (folder / "reviews.tsv").read_text().splitlines()[:40]]
  _write(folder, "reviews.csv more_reviews.csv", "".join(f'"{a}",{b}\n' for a, b in rows))
  _write(folder, "unlabelled.csv", "".join(f'"{text}"\n' for text, _ in rows))
  texts = [text for text, _ in rows[1:]]
  _write(folder, "texts.txt", "\n".join(texts))
  ids = sorted(set(map(int, re.findall(r"sentid:(\d+)", (folder / "sts_test.csv").read_text()))))
  captions = [{"id": n, "image_id": n, "caption": texts[n % len(texts)]} for n in ids]
  _write(folder, "captions_val2014.json", json.dumps({"annotations": captions}))
  records = "".join(json.dumps({"_id": str(n), "text": x}) + "\n" for n, x in enumerate(texts))
  _write(folder, "scifact/corpus.jsonl scifact/queries.jsonl", records)
  titled = ({"title": text[: len(text) // 2], "text": text} for text in texts)
  support.write_jsonl(folder / "documents.jsonl", titled)
  _write(folder, "scifact/qrels/test.tsv", "query-id\tcorpus-id\tscore\n1\t1\t1\n2\t3\t1\n")
  links = re.findall(r"\[\[([A-Z][\w ]+)[|\]]", bz2.decompress((data / DUMP).read_bytes()).decode())
  titles = [title for title, _ in collections.Counter(links).most_common(3000)]
  items = []
  for n, title in enumerate(titles):
    value = {"entity-type": "item", "numeric-id": n // 2}
    claims = {"P1": [{"rank": "normal", "mainsnak": {"datavalue": {"value": value}}}]}
    items.append({"id": f"Q{n}", "sitelinks": {"enwiki": {"title": title}}, "claims": claims})
  dump = "[\n" + ",\n".join(map(json.dumps, items)) + "\n]\n"
  _write(folder, "latest-all.json.bz2", bz2.compress(dump.encode()))


def _pubmed(data, folder):
  """So few articles do not cite each other, so their references are made to."""
  text = gzip.decompress((data / "corpora/pubmed/pubmed26n1334.xml.gz").read_bytes()).decode()
  own = itertools.cycle(re.findall(r"<PMID[^>]*>(\d+)", text))
  text = re.sub(r'(?<=<ArticleId IdType="pubmed">)\d+', lambda _: next(own), text)
  _write(folder, "pubmed/baseline/1.xml.gz", gzip.compress(text.encode()))


def _models(folder):
  """A local folder goes before a hub id, so the two-layer BERT answers to the large ones' names."""
  for name in ("config.json", "vocab.txt", "model.safetensors", "pytorch_model.bin"):
    if found := hub.model_file(support.hub_model(TINY_BERT), name):
      for model in (
        "MODEL",
        *(f"google-bert/bert-base-{x}" for x in ("uncased", "cased", "chinese")),
      ):
        (folder / model).mkdir(parents=True, exist_ok=True)
        (folder / model / name).symlink_to(found)
  # A model must know most of its text, so Chinese characters replace the unused tokens.
  vocabulary = folder / "google-bert/bert-base-chinese/vocab.txt"
  pieces = vocabulary.read_text().split("\n")
  characters = iter(sorted(set((folder / "train283.txt").read_text()) - {*pieces, *" \t\n"}))
  vocabulary.unlink()
  vocabulary.write_text("\n".join(next(characters, p) if "[unused" in p else p for p in pieces))


def bring(data, folder):
  tour.bring_files(data, folder)
  for names, (source, count) in HEADS.items():
    _write(folder, names, _head(data / f"{source}.xz", count))
  for names, source in WHOLE.items():
    _write(folder, names, (data / source).read_bytes())
  for path in (data / "tasks/senteval").rglob("*.xz"):
    name = path.relative_to(data / "tasks/senteval").with_suffix("")
    _write(folder, f"SentEval/data/downstream/{name}", _head(path, 8))
  _json_files(data, folder)
  _made_up(data, folder)
  _pubmed(data, folder)
  _models(folder)
  for names, target in ALIASES.items():
    for name in names.split():
      (folder / name).symlink_to(target)
  (folder / "experiments").symlink_to(support.ROOT / "experiments")
