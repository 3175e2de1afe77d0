"""Models sometimes spell a text with other tokens than the tokenizer would. Sent back, it would miss the cache."""

from array import array
from collections import OrderedDict
from collections.abc import Iterator
from hashlib import blake2b
from itertools import compress, count, pairwise
from threading import Lock

from strata.chat.tokenizer import Tokenizer

MAX_TOKENS = 2**22  # remembered in all, at 4 bytes each


class Spellings:
    """Remembers how the model spelled each run of text between two markers, where that was its own way.

    A run is known by its text and by all tokens before it, so the same words in another conversation are left alone.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._known: OrderedDict[bytes, array[int]] = OrderedDict()  # the last used last
        self._size = 0
        self._lock = Lock()

    def remember(self, prompt: list[int], reply: list[int]) -> None:
        before, end = blake2b(), 0
        for run, marker in self._runs(prompt + reply):
            end += len(run) + len(marker)
            if run and end > len(prompt):
                usual = array("I", self._tokenizer.encode(self._tokenizer.decode(run), parse_special=False))
                if usual != run:
                    self._add(_key(before, usual), run)
            before.update(run + marker)

    def restore(self, ids: list[int]) -> list[int]:
        if not self._known:
            return ids
        before, restored = blake2b(), array("I")
        for run, marker in self._runs(ids):
            with self._lock:
                if (key := _key(before, run)) in self._known:
                    self._known.move_to_end(key)
                    run = self._known[key]
            before.update(run + marker)
            restored += run + marker
        return restored.tolist()

    def _add(self, key: bytes, run: "array[int]") -> None:
        with self._lock:
            if key not in self._known:  # a conversation may already have grown on the first spelling
                self._known[key] = run
                self._size += len(run) + len(key)
            while self._size > MAX_TOKENS:
                self._size -= sum(map(len, self._known.popitem(last=False)))

    def _runs(self, ids: list[int]) -> Iterator[tuple["array[int]", "array[int]"]]:
        """Each with the marker after it; the last has none."""
        tokens, markers = array("I", ids), compress(count(), map(self._tokenizer.marker_ids.__contains__, ids))
        for last, end in pairwise([-1, *markers, len(ids)]):
            yield tokens[last + 1 : end], tokens[end : end + 1]


def _key(before: blake2b, run: "array[int]") -> bytes:
    key = before.copy()
    key.update(run)
    return key.digest()
