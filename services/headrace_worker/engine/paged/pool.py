"""Which KV pages are in use, and which still hold a prefix that is worth keeping. Integers only."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple


def root_of(salt: str) -> bytes:
    return hashlib.blake2b(salt.encode(), digest_size=16, person=b"root").digest()


def hash_of(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Name a page by its tokens and all that precedes them."""
    return hashlib.blake2b(parent + array("q", tokens).tobytes(), digest_size=16).digest()


class _Contents(NamedTuple):
    hash: bytes
    parent: bytes
    tokens: Sequence[int]


class PagePool:
    """Allocates KV pages, counts their users, and keeps freed ones as a prefix cache."""

    def __init__(self, size: int, keep: int | None = None) -> None:
        """With more than `keep` pages cached, it evicts one rather than touch new memory."""
        self.size = size
        self.keep = size if keep is None else keep
        self._users: dict[int, int] = {}
        self._blank: list[int] = []
        self._untouched = 0  # pages from here on have cost no memory yet, so blank ones go first
        self._cached: OrderedDict[int, None] = OrderedDict()  # published and unused, the longest unused first
        self._contents: dict[int, _Contents] = {}
        self._by_hash: dict[bytes, int] = {}
        self._first_child: dict[bytes, int] = {}

    @property
    def used(self) -> int:
        return len(self._users)

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def available(self) -> int:
        return self.size - len(self._users)

    def in_use(self, page: int) -> bool:
        return page in self._users

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        elif self._untouched < self.size and len(self._cached) <= self.keep:
            page, self._untouched = self._untouched, self._untouched + 1
        else:
            page, _ = self._cached.popitem(last=False)
            contents = self._contents.pop(page)
            del self._by_hash[contents.hash]
            if self._first_child.get(contents.parent) == page:
                del self._first_child[contents.parent]
        self._users[page] = 1
        return page

    def share(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._cached.pop(page, None)
            self._users[page] = self._users.get(page, 0) + 1

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # a prefix is evicted from its end
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                if page in self._contents:
                    self._cached[page] = None
                else:
                    self._blank.append(page)

    def publish(self, page: int, parent: bytes, tokens: Sequence[int]) -> bytes:
        """Offer a page that will not change to others. Of two with the same contents, the first stays."""
        name = hash_of(parent, tokens)
        if name not in self._by_hash:
            self._by_hash[name] = page
            self._contents[page] = _Contents(name, parent, tokens)
            self._first_child.setdefault(parent, page)
        return name

    def find(self, name: bytes) -> int | None:
        return self._by_hash.get(name)

    def find_start(self, parent: bytes, tokens: Sequence[int]) -> tuple[int, int] | None:
        """A page behind `parent` that begins as `tokens` do, and for how many of them."""
        page = self._by_hash.get(hash_of(parent, tokens), self._first_child.get(parent))  # a moved page may be partial
        if page is None:
            return None
        pairs = list(zip(self._contents[page].tokens, tokens, strict=False))
        alike = next((at for at, (theirs, ours) in enumerate(pairs) if theirs != ours), len(pairs))
        return (page, alike) if alike else None
