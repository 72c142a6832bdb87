"""`stash`."""

from __future__ import annotations

import re
from functools import lru_cache
from types import NoneType
from typing import TYPE_CHECKING, Any, NoReturn, Self

from streamcopy import _core
from streamcopy._interop import jax
from streamcopy._tree.containers import Opened
from streamcopy._tree.pairs import refuse_temporaries
from streamcopy._tree.reusable import ReusableSkeleton
from streamcopy._tree.roles import Role, role_of
from streamcopy._tree.skeleton import Skeleton
from streamcopy._tree.tensors import open_tensor
from streamcopy._tree.uploads import Upload, refuse_capture

if TYPE_CHECKING:
    from streamcopy._core import _Stream


def _open_to_write(tensor: Any, skeleton: Skeleton) -> Opened:
    if not ((opened := open_tensor(tensor, skeleton)) and opened.members):
        raise TypeError("out has a tensor whose memory we cannot reach; restore without out")
    return opened


@lru_cache(256)
def _role_in_out(kind: type) -> Role:
    role = Role(lambda _: True) if kind is NoneType else role_of(kind)
    return role._replace(open=_open_to_write) if role.open is open_tensor else role


class Stash:
    """A tree's values, kept in pinned memory. `stash` makes one."""

    def __init__(
        self, skeleton: ReusableSkeleton, arrays: _core.StashedArrays, taken: _core.Transfer
    ) -> None:
        self._arrays, self._taken = arrays, taken
        self._skeleton: ReusableSkeleton | None = skeleton
        self._numbers: dict[str, int] | None = None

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
        if (skeleton := self._skeleton) is None:
            raise ValueError(
                "this Stash is closed, and its values are gone; restore it before that"
            )
        device = self._arrays.device
        refuse_capture(device, "a Stash cannot be restored in a graph; do it before the capture")
        if out is None:
            return Upload(self._arrays.restore, skeleton.fill, device)
        paths, dsts, numbers = self._pair_up(skeleton, out)
        unordered: list[_core.Transfer] = []

        def start(stream: _core.Stream, _: object) -> list[Any]:
            try:
                transfer, host_must_wait = self._arrays.restore_into(stream, dsts, numbers)
            except (TypeError, ValueError) as error:
                error.args = (re.sub(r"dsts\[(\d+)]", lambda at: paths[int(at[1])], str(error)),)
                raise
            if host_must_wait:
                unordered.append(transfer)
            return [transfer]

        def finish(_: object) -> Any:
            for each in unordered:
                each.wait()
            return out

        return Upload(start, finish, device)

    def _pair_up(self, skeleton: Skeleton, out: Any) -> tuple[list[str], list[Any], list[int]]:
        """The paths of its arrays, the arrays, and the number of the stash's array for each."""
        refuse_temporaries(out, "out")
        if self._numbers is None:
            firsts, places = self._arrays.first_of_ties, skeleton.numbers_by_path().items()
            self._numbers = {f"out{path.removeprefix('tree')}": firsts[i] for path, i in places}
        known, its_own = self._numbers, Skeleton("out", skeleton.gpu, False, _role_in_out)
        arrays = its_own.take_apart(out)
        named = {path: arrays[i] for path, i in its_own.numbers_by_path().items()}
        paths = [path for path, each in named.items() if each is not None]
        covered = {known.get(each) for each in named}
        lines = [f"there is no array at {path}" for path, i in known.items() if i not in covered]
        lines += [f"the stash has no array for {each}" for each in paths if each not in known]
        if lines:
            raise ValueError("\n  ".join(["the trees differ, and nothing was restored:", *lines]))
        return paths, [named[each] for each in paths], [known[each] for each in paths]

    def close(self) -> None:
        """Wait for the copies that use its memory, and give that back to the system."""
        self._skeleton = None
        self._arrays.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Stash cannot be pickled or copied; restore it, or use to_host_async")

    def __repr__(self) -> str:
        state = f"in {self.host_nbytes} on the host" if self._skeleton else "closed"
        return f"<Stash of {self.nbytes} bytes, {state}>"


def stash(tree: Any, stream: _Stream = None, *, compress: bool = False) -> Stash:
    """Keep the values of an array, or of those in nested containers, in pinned host memory.

    They are the values as of this call: later work on the arrays' own streams waits until they have
    been read. With `compress`, bfloat16 and float32 arrays shrink with no loss, and the call waits
    for the stream to learn by how much.
    """
    devices: list[int] = []
    skeleton = ReusableSkeleton("tree", lambda: devices[0], True)
    arrays = skeleton.take_apart(tree)
    skeleton.warn()
    may_be_held = jax.replace_with_copies(arrays)
    stashed, taken = skeleton.naming_leaves(_core.stash_leaves, arrays, stream, compress)
    devices.append(stashed.device)
    if not may_be_held:
        taken.wait()
    return Stash(skeleton, stashed, taken)
