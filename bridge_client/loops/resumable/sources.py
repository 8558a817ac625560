"""The script's loaders, samplers and data sets, also those that it goes through in its own way.

A validation loader has state too: the first pass of its persistent workers draws a seed, and no later one does.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, Dataset, Sampler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from bridge_client import _patches
from bridge_client._state import digests, generators, order
from bridge_client._state.attributes import is_the_users
from bridge_client._state.best_effort import BestEffort
from bridge_client._state.loaders import Tracked
from bridge_client._state.order import Order
from bridge_client.loops.resumable.feeds import Feed, Saved, inner_of, is_a_loader, own_numbers

_MAX_DEPTH, _MAX_ITEMS, _MAX_OBJECTS = 3, 128, 4000


class Sources:
    def __init__(self, best_effort: BestEffort) -> None:
        self._best_effort, self._order = best_effort, Order()
        # Those that were there as the first loop began, by where the script holds them.
        self._feeds: dict[str, Feed] = {}
        self._loose: dict[str, Any] = {}
        # Those that the script has made since, the latest last.
        self._later: list[Feed] = []
        # The ids of all that the script held then, and may go through in each epoch.
        self._at_hand: set[int] = set()
        # Each with its loader.
        self._iterators: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def find(self, roots: Mapping[str, Any]) -> None:
        """Safe to repeat. Persistent workers must be known before they start."""
        reached = list(_reach(roots))
        self._at_hand = {id(one) for _, one in reached}
        found = [(name, one) for name, one in reached if is_a_loader(one) or isinstance(one, (Dataset, Sampler))]
        # A wrapper comes before the loader inside it.
        for name, one in sorted(found, key=lambda item: inner_of(item[1]) is item[1]):
            if is_a_loader(one) and not any(feed.inner is inner_of(one) for feed in self._feeds.values()):
                if name in self._feeds:
                    self._feeds[name].tracked.release()
                self._feeds[name] = Feed(one, self._order, self._best_effort)
        inside = self._parts()
        self._loose = {name: one for name, one in found if not is_a_loader(one) and id(one) not in inside}
        self._watch()

    def watching(self) -> contextlib.AbstractContextManager[None]:
        make: Any = _BaseDataLoaderIter.__init__

        def noted(iterator: Any, loader: Any, *arguments: Any, **keywords: Any) -> None:
            make(iterator, loader, *arguments, **keywords)
            self._iterators[iterator] = weakref.ref(loader)

        return _patches.attribute("loaders' iterators", _BaseDataLoaderIter, "__init__", noted)

    def loaders(self) -> dict[str, Any]:
        return {name: feed.inner for name, feed in self._feeds.items()}

    def tracked(self) -> list[Tracked]:
        return [feed.tracked for feed in self._feeds.values()]

    def by_name(self) -> dict[str, Any]:
        return {**{name: feed.loader for name, feed in self._feeds.items()}, **self._loose}

    def feed(self, loader: Any) -> Feed:
        known = (*self._feeds.values(), *self._later)
        if (found := next((one for one in known if one.inner is inner_of(loader)), None)) is not None:
            found.loader = loader
            return found
        self._let_go(self._later)
        self._later.append(Feed(loader, self._order, self._best_effort))
        self._watch()
        return self._later[-1]

    def pass_ends(self, feed: Feed) -> None:
        feed.tracked.pass_ends()
        if feed in self._later and not _has_persistent_workers(feed.inner):
            self._let_go([feed])

    def name_of(self, feed: Feed | None) -> str | None:
        return next((name for name, one in self._feeds.items() if one is feed), None)

    def close(self) -> None:
        for feed in (*self._feeds.values(), *self._later):
            feed.tracked.release()

    # Their state

    def take(self, running: Feed | None = None) -> dict[str, Saved]:
        """Of those that are between passes."""
        feeds = {name: one.take(is_between_passes=True) for name, one in self._feeds.items() if one is not running}
        loose = {
            name: {"order": self._order.take(one), "numbers": own_numbers(one)} for name, one in self._loose.items()
        }
        return {**feeds, **loose}

    def put(self, saved: Mapping[str, Saved], running: str | None = None, keeps_workers: bool = False) -> list[str]:
        """Changes the random state. The workers of the `running` one would only be started twice."""
        lost = []
        for name, feed in self._feeds.items():
            if "position" in (kept := saved.get(name, {})):
                if not (keeps_workers or name == running):
                    lost += feed.go_to(kept, is_between_passes=True)
                feed.put_now(kept)
        for name in self._loose.keys() & saved.keys():
            self._order.put(saved[name]["order"], self._loose[name])
            generators.put(saved[name]["numbers"], self._loose[name])
        return lost

    def contents(self, feed: Feed) -> dict[str, str]:
        """Digests of the data that the script has made for this pass. A resume makes it again, maybe not alike."""
        old = self._parts() | {id(part) for one in self._loose.values() for _, part in order.parts(one)}
        new = ((name, part) for name, part in order.parts(feed.inner) if id(part) not in old)
        return {
            f"{name}.{field}": digests.of(one)
            for name, part in new
            for field, one in (vars(part) if isinstance(part, Dataset) else {}).items()
            if type(one) not in digests.SCALARS and digests.is_plain(one)
        }

    def unfollowed(self, running: Feed | None, variables: Iterable[object]) -> list[str]:
        """Why a resume would lose the place of a loader that nothing has shown us. A variable speaks for itself."""
        if running is not None and running.is_opaque:
            return []
        feeds, named = [*self._feeds.values(), *self._later], {*map(id, variables)}
        loaders = {id(iterator): loader() for iterator, loader in self._iterators.items()}
        lost = []
        for iterator, holders in _with_holders(list(self._iterators)):
            loader, kind = loaders[id(iterator)], type(iterator._dataset).__name__
            is_kept = getattr(loader, "_iterator", None) is iterator
            if is_kept and _has_persistent_workers(loader) and not any(loader is feed.inner for feed in feeds):
                lost.append(f"the persistent workers of a loader of {kind} start afresh, since it was made in the loop")
            elif holders > is_kept and id(iterator) not in named and not (running and loader is running.inner):
                lost.append(f"a loader of {kind} begins its pass again, since it was not given to run.enumerate()")
        return lost

    def _parts(self) -> set[int]:
        return {id(part) for feed in self._feeds.values() for _, part in order.parts(feed.inner)}

    def _let_go(self, feeds: list[Feed]) -> None:
        """One that is built anew in each epoch may hold gigabytes, which the script frees before it loads the next."""
        for feed in [one for one in feeds if id(one.loader) not in self._at_hand]:
            self._later.remove(feed)
            feed.tracked.release()
        self._watch()

    def _watch(self) -> None:
        self._order.watch([*(one.inner for one in (*self._feeds.values(), *self._later)), *self._loose.values()])


def _has_persistent_workers(loader: object) -> bool:
    return getattr(loader, "persistent_workers", False) and getattr(loader, "_iterator", None) is not None


def _reach(roots: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Through containers and the script's own objects, the nearest first."""
    found, seen = [(name, one, 0) for name, one in roots.items()], set[int]()
    for name, value, depth in found:
        if type(value) in digests.SCALARS or id(value) in seen or len(seen) > _MAX_OBJECTS:
            continue
        seen.add(id(value))
        yield name, value
        held = vars(value) if is_the_users(value) and not isinstance(value, (type, Dataset, DataLoader)) else value
        if depth < _MAX_DEPTH and type(held) in (dict, list, tuple) and len(held) <= _MAX_ITEMS:
            items = held.items() if type(held) is dict else enumerate(held)
            found += [(f"{name}.{key}", one, depth + 1) for key, one in items if type(key) in (str, int)]


def _with_holders(objects: list[Any]) -> Iterator[tuple[Any, int]]:
    """Each with how many others refer to it. A `for` statement's reference shows in no other way."""
    objects.append(object())
    *counts, alone = (sys.getrefcount(one) for one in objects)
    return zip(objects, (count - alone for count in counts))
