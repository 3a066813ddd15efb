"""Pickling of users' functions and classes."""

from typing import Any, Self

import cloudpickle


class CloudPickled:
    """An immutable object that any pickler can send to a worker, even with code from `__main__` or a notebook."""

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __getstate__(self) -> bytes:
        return cloudpickle.dumps(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))
