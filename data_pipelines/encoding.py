"""From a document's text to its tokens, word starts, sentences and mentions."""

import string

import numpy as np
import tokenizers
from jaxtyping import Bool

from plmx.data.corpus_writer import TokenizedDocument, TokenMention
from plmx.data.tokenizer import Tokenizer
from plmx.data_pipelines.documents import Document
from plmx.data_pipelines.segmentation import HAN, jieba_word_ends, split_sentences

_PUNCTUATION = set(string.punctuation) - set("'=>")


def _word_starts(sentence: str, encoding: tokenizers.Encoding) -> Bool[np.ndarray, "T"]:
  """A token continues a word if it is a later piece of it, or starts in the same jieba word."""
  starts = np.diff(np.array(encoding.word_ids), prepend=-1) != 0
  starts |= np.array([token in _PUNCTUATION for token in encoding.tokens])
  if not HAN.search(sentence):
    return starts
  offsets = [min(start, len(sentence) - 1) for start, _ in encoding.offsets]
  # Tokenizers that split only at spaces take a whole Chinese clause for one word.
  starts |= np.array([HAN.match(sentence, offset) is not None for offset in offsets])
  words = np.searchsorted(jieba_word_ends(sentence), offsets, side="right")
  return starts & (np.diff(words, prepend=-1) != 0)


def tokenize_document(document: Document, tokenizer: Tokenizer) -> TokenizedDocument | None:
  """None if the text has no tokens. A mention that covers no token is left out."""
  ranges = list(split_sentences(document.text))
  texts = [document.text[start:stop] for start, stop in ranges]
  sentences = [
    s for s in zip(ranges, texts, tokenizer.encode_plain(texts), strict=True) if len(s[2])
  ]
  if not sentences:
    return None
  mentions = []
  if document.mentions:
    offsets = np.concatenate([np.add(encoding.offsets, at) for (at, _), _, encoding in sentences])
    firsts = np.searchsorted(offsets[:, 1], [m.start for m in document.mentions], side="right")
    stops = np.searchsorted(offsets[:, 0], [m.end for m in document.mentions])
    mentions = [
      TokenMention(int(first), int(stop), mention.entity)
      for first, stop, mention in zip(firsts, stops, document.mentions, strict=True)
      if first < stop
    ]
  return TokenizedDocument(
    id=document.id,
    title=document.title,
    tokens=np.concatenate([np.array(encoding.ids, np.int32) for *_, encoding in sentences]),
    word_starts=np.concatenate([_word_starts(text, encoding) for _, text, encoding in sentences]),
    sentence_lengths=np.array([len(encoding) for *_, encoding in sentences]),
    links=list(dict.fromkeys(link for link in document.links if link != document.id)),
    mentions=mentions,
  )
