"""From the `data.link_*` settings to the links that pairs follow."""

import functools
from typing import Any

import filelock
import numpy as np

from plmx import files, log
from plmx.data.corpus import Corpus
from plmx.data.graph import LinkOptions, Links, random_links, stored_links

_NEIGHBOURS = 5  # As in the paper.


def tfidf_links(corpus: Corpus) -> Links:
  """Each document's nearest by TF-IDF. They take long to find, so they are cached."""
  from plmx.data_pipelines import tfidf

  path = files.cache_folder("links") / f"{corpus.fingerprint[:24]}-{_NEIGHBOURS}.npz"
  with filelock.FileLock(path.with_suffix(".lock")):
    if not path.exists():
      log.info(f"Linking each document of {corpus.name} to its {_NEIGHBOURS} nearest by TF-IDF.")
      targets, counts = tfidf.neighbours(corpus, _NEIGHBOURS)
      with files.new_file(path) as draft, open(draft, "wb") as file:
        np.savez(file, bounds=np.concatenate([[0], np.cumsum(counts)]), targets=targets)
  with np.load(path) as stored:
    return Links(**stored)


def link_options(data: Any) -> LinkOptions:
  graphs = {"corpus": stored_links, "tfidf": tfidf_links, "random": random_links}
  return LinkOptions(
    links_of=functools.cache(graphs[data.link_graph]),  # Training and evaluation share them.
    diversity=data.link_diversity,
    anchored=data.link_scope == "segment" and data.link_graph == "corpus",
    thirds=data.link_thirds,
    cap=data.link_cap,
  )
