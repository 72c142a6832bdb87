"""`stash`."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self

from streamcopy import _core
from streamcopy._interop import jax
from streamcopy._tree.containers import Options
from streamcopy._tree.pending import Upload, refuse_capture
from streamcopy._tree.spec import Leaves, Spec, flatten, names, pair, paths

if TYPE_CHECKING:
    from streamcopy._core import _Stream


class Stash:
    """A tree's values, kept in pinned memory or compressed on the GPU. `stash` makes one."""

    def __init__(self, tree: Any, stream: _Stream, compress: bool, on: str) -> None:
        self._options = Options(lambda: device, "source", is_snapshot=True)
        leaves, spec = flatten(tree, "tree", self._options)
        spec.warn(level=4)
        self._count = len(leaves)
        self._spec: Spec | None = spec
        self._paired, self._numbers = spec, [*range(len(leaves))]
        if not spec.is_plain:  # Arrays that are the same memory as the leaves are tied to those.
            others, self._paired = flatten(
                tree, "tree", Options(self._options.gpu, pairs="to read")
            )
            known, count = {id(each): i for i, each in enumerate(leaves)}, len(leaves)
            self._numbers = [known.setdefault(id(each), len(known)) for each in others]
            added = [i for i, number in enumerate(self._numbers) if number >= count]
            leaves = Leaves(
                [*leaves, *(others[i] for i in added)],
                lambda i: spec.name_of(i) if i < count else others.name_of(added[i - count]),
            )
        may_be_held = jax.replace_with_copies(leaves)
        self._arrays, self._taken = _core.stash_leaves(leaves, stream, compress, on)
        device = self._arrays.device
        if not may_be_held:
            self._taken.wait()

    @property
    def nbytes(self) -> int:
        """The size of the arrays, with tied ones counted once."""
        return self._arrays.nbytes

    @property
    def host_nbytes(self) -> int:
        """The pinned memory that they take, which is zero once it is closed."""
        return self._arrays.host_nbytes

    def done(self) -> bool:
        """Whether the sources have been read, or the copy has failed."""
        return self._taken.done()

    def wait(self, timeout: float | None = None) -> None:
        """Block until it is done, and let go of the sources. `restore` does not need that."""
        self._taken.wait(timeout)

    def restore(self, *, out: Any = None) -> Upload:
        """Start bringing the values to the GPU, beside the work that is queued next.

        The result is a new tree with the source's types, layouts and ties, or else `out`, whose
        arrays are written after what the current stream has queued so far. A None in `out` leaves
        that array out.
        """
        if (spec := self._spec) is None:
            raise ValueError(
                "this Stash is closed, and its values are gone; restore it before that"
            )
        device = self._arrays.device
        refuse_capture(device, "a Stash cannot be restored in a graph; do it before the capture")
        if out is None:
            return Upload(partial(self._arrays.restore, count=self._count), spec.fill, device)
        dsts, numbers = self._pair_up(out)
        unordered: list[_core.Transfer] = []

        def start(stream: _core.Stream, _: object) -> list[Any]:
            transfer, host_must_wait = self._arrays.restore_into(stream, dsts, numbers)
            if host_must_wait:
                unordered.append(transfer)
            return [transfer]

        def finish(_: object) -> Any:
            for each in unordered:
                each.wait()
            return out

        return Upload(start, finish, device)

    def _pair_up(self, out: Any) -> tuple[Leaves, list[int]]:
        """Its arrays, and the number of the stash's array for each."""
        arrays, spec = flatten(out, "out", Options(self._options.gpu, pairs="to write"))
        both, extra, missing, left_out = pair(spec, self._paired, none_leaves_out=True)
        lines = [f"the stash has no array for {each}" for each in paths("out", extra)]
        if missing:  # One array of a tie will do.
            firsts = self._arrays.first_of_ties
            reached = [of for _, _, of in both] + [of for _, of in left_out]
            covered = {firsts[self._numbers[each]] for each in reached}
            missing = [each for each in missing if firsts[self._numbers[each[1]]] not in covered]
        if lines := [f"there is no array at {each}" for each in paths("out", missing)] + lines:
            raise ValueError("\n  ".join(["the trees differ, and nothing was restored:", *lines]))
        dsts = Leaves([arrays[to] for _, to, _ in both], names("out", both))
        return dsts, [self._numbers[of] for _, _, of in both]

    def close(self) -> None:
        """Wait for the copies that use its memory, and give that back to the system."""
        self._spec = None
        self._arrays.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Stash cannot be pickled or copied; restore it, or use to_host_async")

    def __repr__(self) -> str:
        state = f"in {self.host_nbytes} on the host" if self._spec else "closed"
        if nbytes := self._arrays.device_nbytes:
            state = f"in {nbytes} on the device"
        return f"<Stash of {self.nbytes} bytes, {state}>"


def stash(
    tree: Any,
    stream: _Stream = None,
    *,
    compress: bool = False,
    on: Literal["host", "device"] = "host",
) -> Stash:
    """Keep the values of an array, or of those in nested containers, in pinned host memory.

    They are the values as of this call: later work on the arrays' own streams waits until they have
    been read. With `compress`, bfloat16 and float32 arrays shrink with no loss, and the call waits
    for the stream to learn by how much. They can then stay `on` the device.
    """
    return Stash(tree, stream, compress, on)
