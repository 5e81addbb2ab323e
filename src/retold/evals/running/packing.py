"""A user's functions as bytes, for a worker that is no fork: on macOS, Windows or a cluster."""

import pickle
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import ModuleType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from retold.errors import RetoldError
from retold.evals.running.inputs import is_own


def pack(value: object, rebuild: Callable[[], object] | None) -> bytes:
    """The user's own modules go by value, so the worker needs only the installed packages.

    Where the value holds what cannot be sent, such as a client, `rebuild` goes in its place.
    """
    own = list(_own_modules())
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(lambda: value))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        if rebuild is None:
            raise RetoldError(
                f"the eval cannot be sent to a worker: {error}. Build clients and connections "
                "inside the subject, or run the eval from a file with `retold eval`."
            ) from None
        return pickle.dumps(rebuild)
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)


@lru_cache(4)
def unpack(packed: bytes) -> Any:
    return pickle.loads(packed)()


def _own_modules() -> Iterator[ModuleType]:
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and name == module.__name__ and is_own(file):
            yield module
