"""A job as bytes, for a worker that is no fork: on macOS, Windows or a cluster.

The user's own code goes by value where it can: the worker then needs none of their files, and sees
what they changed after importing it. Where that code holds what cannot be copied, such as a client,
the worker builds its own, by running the eval's file or else by importing the user's modules.
"""

import dataclasses
import marshal
import pickle
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from io import BytesIO
from types import CodeType, ModuleType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from retold.errors import RetoldError
from retold.evals.running.inputs import is_own
from retold.evals.running.job import Job

_CANNOT_PICKLE = pickle.PicklingError, TypeError, AttributeError, ValueError, RuntimeError
_CACHED = type(lru_cache(len))


def pack_job(job: Job, local: bool) -> bytes:
    """Only a `local` worker can import the user's modules, or is trusted with their keys."""
    evals = {name: dataclasses.replace(eval, samples=[]) for name, eval in job.evals.items()}
    modules = _own_modules()
    try:
        build = _by_value(evals, modules)
    except _CANNOT_PICKLE as error:
        if not (job.rebuild or local):
            raise _unsendable(error) from None
        build = job.rebuild or _by_import(evals, modules)
    return bytes(cloudpickle.dumps((build, dataclasses.replace(job, evals={}, rebuild=None))))


@lru_cache(4)
def unpack_job(packed: bytes) -> Job:
    parts: tuple[Callable[[], Any], Job] = pickle.loads(packed)
    build, job = parts
    return dataclasses.replace(job, evals=build())


def _unsendable(error: Exception) -> RetoldError:
    return RetoldError(
        f"the eval cannot be sent to a worker: {error}. Build clients and connections "
        "inside the subject, or run the eval from a file with `retold eval`."
    )


def _own_modules() -> dict[str, ModuleType]:
    """Without the running script, which a worker must not run again."""
    return {
        name: module
        for name, module in list(sys.modules.items())
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
        and name == module.__name__ != "__main__"
        and is_own(file)
    }


def _by_value(value: object, modules: dict[str, ModuleType]) -> Callable[[], Any]:
    for module in modules.values():
        cloudpickle.register_pickle_by_value(module)
    try:
        return partial(pickle.loads, _pickled(value, lambda part: NotImplemented))
    finally:
        for module in modules.values():
            cloudpickle.unregister_pickle_by_value(module)


def _by_import(value: object, modules: dict[str, ModuleType]) -> Callable[[], Any]:
    from retold.capture.clients import AsyncClient, Client

    places = {
        id(part): (module, name)
        for module in modules.values()
        for name, part in vars(module).items()
    }

    def reduce(part: object) -> Any:
        # What `from myapp import client` brought is the worker's own `myapp.client`.
        if id(part) in places and not _can_copy(part):
            return getattr, places[id(part)]
        if isinstance(part, Client | AsyncClient):
            return partial(type(part), **part.built_with), ()
        return NotImplemented

    try:
        data = _pickled(value, reduce)
    except _CANNOT_PICKLE as error:
        raise _unsendable(error) from None
    return partial(_imported, data, {name: str(m.__file__) for name, m in modules.items()})


def _can_copy(value: object) -> bool:
    try:
        cloudpickle.dumps(value)
    except _CANNOT_PICKLE:
        return False
    return True


def _imported(data: bytes, files: dict[str, str]) -> Any:
    class Finder:
        """For modules that were loaded from outside `sys.path`, as pytest's may be."""

        def find_spec(self, name: str, *unused: object) -> ModuleSpec | None:
            if name in files:
                return spec_from_file_location(name, files[name])
            if any(known.startswith(f"{name}.") for known in files):
                return ModuleSpec(name, None, is_package=True)
            return None

    sys.meta_path.append(Finder())
    return pickle.loads(data)


def _pickled(value: object, reduce: Callable[[object], Any]) -> bytes:
    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, part: Any) -> Any:
            if (reduced := reduce(part)) is not NotImplemented:
                return reduced
            # cloudpickle drops the name of its file, by which a subject's error is placed.
            if isinstance(part, CodeType):
                return marshal.loads, (marshal.dumps(part),)
            if isinstance(part, _CACHED) and _is_copied(part.__module__):
                return _cached, (part.__wrapped__, part.cache_parameters())
            return super().reducer_override(part)

    Pickler(file := BytesIO()).dump(value)
    return file.getvalue()


def _is_copied(module: str) -> bool:
    """Whether its functions go by value. A cached one would still go by name, and not be found."""
    by_value = module in cloudpickle.list_registry_pickle_by_value()
    return by_value or module == "__main__" or module not in sys.modules


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)
