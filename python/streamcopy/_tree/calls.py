"""The calls that take a tree."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from streamcopy import _core
from streamcopy._interop import jax, torch
from streamcopy._interop.like import Choice, wrapper_for_pinned
from streamcopy._tree.containers import Options
from streamcopy._tree.nodes import has_members
from streamcopy._tree.pending import Download, Drain, Upload, refuse_capture
from streamcopy._tree.spec import Leaves, Pairing, Spec, flatten, names, pair, paths

if TYPE_CHECKING:
    from streamcopy._core import _Read, _Stream

LEAST_SNAPSHOT_BYTES = 64 << 20
_LEAST_THREAD_BYTES = 4 << 20


def to_device_tree(
    tree: Any,
    stream: _Stream = None,
    *,
    read: _Read = "auto",
    like: object = "source",
    device: object = None,
    keep_ties: bool = False,
) -> Any:
    """Copy the arrays in nested containers to the GPU, and return the same nesting.

    Small arrays share one transfer, and each result has its own memory. Leaves that are the same
    view of the same memory cross the link once, and with `keep_ties` share their result. Arrays
    that are on a GPU already, and leaves that are no arrays, pass through. See `to_device`.
    """
    options = Options(partial(_core.device_of_tree, stream, device), like)
    leaves, spec = flatten(tree, "tree", options)
    spec.warn()
    return spec.fill(_core.upload_leaves(leaves, stream, read, like, device, keep_ties))


def to_device_async(tree: Any, *, like: object = "source", device: object = None) -> Upload:
    """Start `to_device_tree` on a stream of ours, so that it overlaps the work that is queued next.

    It follows what the current stream has queued so far. A pageable source is read during the call,
    and a pinned one may be changed once the `Upload` is done.
    """
    number = _core.device_of_tree(None, device)
    refuse_capture(number, "to_device_async cannot be captured in a graph; use to_device_tree")
    leaves, spec = flatten(tree, "tree", Options(lambda: number, like))
    spec.warn()

    def start(stream: _core.Stream, allocated: list[Any]) -> list[Any]:
        return _core.upload_leaves(leaves, stream, "auto", like, number, False, allocated)

    return Upload(start, spec.fill, number)


class Pairs(NamedTuple):
    """The bindings take the fields by position."""

    dsts: Leaves
    srcs: Leaves
    """One for each destination, but for the last ones."""
    unexpected: list[str]
    """Where the destination lacks an array."""


def _spread_of(tensor: Any) -> str:
    return f"the shape {tuple(tensor.shape)} and placements {tuple(tensor.placements)}"


_TO_WRITE = Options(whole_tensors=True, pairs="to write")
_TO_READ = Options(whole_tensors=True, pairs="to read", is_snapshot=True)


def _pair_up(
    dst: Any, src: Any, strict: bool = True, called: tuple[str, str] = ("dst", "src")
) -> tuple[Pairs, Pairing, Leaves, tuple[Leaves, Spec]]:
    """It also returns each tree's leaves, and warns the caller's caller of those out of reach."""
    targets, to = flatten(dst, called[0], _TO_WRITE)
    sources, of = flatten(src, called[1], _TO_READ)
    to.warn(of, level=4)
    pairing = pair(to, of)
    places: list[Any] = pairing.both
    if strict and pairing.only_dst:
        places = places + pairing.only_dst
    dsts = Leaves([targets[each[1]] for each in places], names(called[0], places))
    srcs = Leaves([sources[each[2]] for each in pairing.both], names(called[1], places))
    if any(map(_stands_for_another, {*map(type, targets), *map(type, sources)})):
        for i, (target, source) in enumerate(zip(dsts, srcs, strict=False)):
            both = torch.is_distributed(type(target)) and torch.is_distributed(type(source))
            if both and _spread_of(target) != _spread_of(source):
                raise ValueError(
                    f"{srcs.name_of(i)} has {_spread_of(source)}, but {dsts.name_of(i)} has "
                    f"{_spread_of(target)}; redistribute it first"
                )
        dsts[:], srcs[:] = map(_local, dsts), map(_local, srcs)
    unexpected = paths(called[0], pairing.only_src) if strict and pairing.only_src else []
    return Pairs(dsts, srcs, unexpected), pairing, targets, (sources, of)


@lru_cache(64)
def _stands_for_another(kind: type) -> bool:
    return hasattr(kind, "to_local") or kind.__module__.startswith("jax")


def _local(leaf: Any) -> Any:
    if jax.is_key(leaf):
        return jax.key_parts(leaf)[0][0]
    return leaf.detach().to_local() if torch.is_distributed(type(leaf)) else leaf


def copy_tree(
    dst: Any,
    src: Any,
    stream: _Stream = None,
    *,
    cast: bool = False,
    strict: bool = True,
    read: _Read = "auto",
) -> _core.Transfer:
    """Copy each array of `src` into the one that `dst` has at the same key or position.

    It works in any direction, with the promises of `copy`, and checks all of both trees before it
    queues anything. With `strict`, each array needs a partner, though one will do for a set of tied
    destinations. Without it, the result's `missing` and `unexpected` have the paths of those that
    had none. With `cast`, the GPU converts between floating-point dtypes, or from uint8.
    """
    if not isinstance(strict, bool):
        raise TypeError(f"strict is {strict!r}; pass True or False")
    pairs, pairing, *_ = _pair_up(dst, src, strict)
    skipped = (
        ([], []) if strict else (paths("dst", pairing.only_dst), paths("src", pairing.only_src))
    )
    return _core.copy_leaves(pairs, stream, cast, read, skipped)


def prepare(dst: Any, src: Any, *, read: _Read = "auto", cast: bool = False) -> _core.Prepared:
    """Check and plan a `copy` of two arrays, a `copy_batch` of two lists, or a `copy_tree`."""
    members = dst if isinstance(dst, list | tuple) else [dst]
    if any(has_members(each) or torch.is_distributed(each) for each in set(map(type, members))):
        return _core.prepare_leaves(_pair_up(dst, src)[0], read, cast)
    return _core.prepare(dst, src, read, cast)


def pinned_like(tree: Any, *, like: object = "source") -> Any:
    """Return the same nesting, with new arrays in pinned memory that are not initialised.

    They have their sources' shapes, dtypes, dense layouts and ties, and share one allocation.
    """
    Choice(like, on_host=True)
    leaves, spec = flatten(tree, "tree", Options(None, like))
    spec.warn()
    results: dict[int, object] = {}
    wrappers: dict[object, Callable[[Any], object]] = {}
    for i, each in enumerate(pinned := _core.pinned_leaves(leaves)):
        if (kind := (type(leaves[i]), each.dtype)) not in wrappers:
            wrappers[kind] = wrapper_for_pinned(like, *kind, partial(spec.name_of, i))
        results.setdefault(id(each), wrappers[kind](each))
    return spec.fill([results[id(each)] for each in pinned])


def to_host_async(
    tree: Any,
    stream: _Stream = None,
    *,
    like: object = "source",
    out: Any = None,
    keep_ties: bool = False,
) -> Download:
    """Start copying an array, or those in nested containers, to the host.

    The result has the values as of this call: later work on the arrays' own streams waits until
    they have been read. Arrays that are on the host already are copied during the call. Leaves that
    are the same view of the same memory cross the link once, and with `keep_ties` share their
    result. With `out`, such as a tree from `pinned_like`, the result has its arrays, and nothing is
    allocated on either side.
    """
    if out is not None:
        if keep_ties or not (isinstance(like, str) and like == "source"):
            raise TypeError("the results are the arrays of out; leave like and keep_ties out")
        return _download_into(*_pair_up(out, tree, True, ("out", "tree")), tree, stream)
    leaves, spec = flatten(tree, "tree", Options(None, like, is_snapshot=True))
    spec.warn()
    may_be_held = jax.replace_with_copies(leaves)
    results, taken, arrivals, repeats = _core.start_download(
        leaves, stream, like, keep_ties, LEAST_SNAPSHOT_BYTES
    )
    if not may_be_held:
        taken.wait()
    work: _core.Transfer | Drain = taken
    if arrivals and isinstance(first := arrivals[0][1], _core.DeviceArray):
        work = Drain(taken, first.device, arrivals, repeats)
    elif sum(dst.nbytes for dst, _ in arrivals + repeats) >= _LEAST_THREAD_BYTES:
        work = Drain(taken, _core.current_device(), arrivals, repeats)
    last: list[Any] = arrivals + repeats if work is taken else []

    def finish() -> Any:
        for dst, src in last:
            np.copyto(dst, src)
        wrapped = {id(each): wrap(each) if wrap else each for each, wrap in results}
        return spec.fill([wrapped[id(each)] for each, _ in results])

    return Download(work, finish)


def _download_into(
    pairs: Pairs,
    pairing: Pairing,
    targets: Leaves,
    source: tuple[Leaves, Spec],
    tree: Any,
    stream: _Stream,
) -> Download:
    leaves, spec = source
    sources = leaves
    if not spec.is_plain:
        leaves, spec = flatten(tree, "tree", Options(is_snapshot=True, whole_tensors=True))
    partners = {id(sources[of]): targets[to] for _, to, of in reversed(pairing.both)}
    if not (pairs.unexpected or partners.keys() >= {*map(id, leaves)}):
        raise ValueError(
            "tree makes some of its arrays each time that they are asked for, or has some beside "
            "a mapping's items; pass them in a dict"
        )
    taken = _core.download_leaves(pairs, stream)
    if jax.on_gpus(pairs.srcs):  # The next step may donate them.
        taken.wait()
    return Download(taken, partial(spec.fill, [partners[id(each)] for each in leaves]))
