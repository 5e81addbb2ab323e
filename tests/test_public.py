"""Every type that a user is handed can be imported from a public module, and says what it is."""

import inspect
import re
import sys
import typing

import pytest

import retold
from retold import events, types
from retold.session import facts

PUBLIC = {
    *(getattr(retold, name) for name in retold.__all__),
    *(v for m in (events, types, types.atif) for v in vars(m).values() if inspect.isclass(v)),
}
BY_NAME = {each.__name__: each for each in PUBLIC if inspect.isclass(each)}


def classes_in(annotation, module):
    annotation = getattr(annotation, "__forward_arg__", annotation)
    if isinstance(annotation, str):
        for name in re.findall(r"\w+", annotation):
            found = vars(sys.modules[module]).get(name) or BY_NAME.get(name)
            assert found or not name[0].isupper() or name == "None", f"{name} is not public"
            yield from classes_in(found, module)
    elif typing.get_origin(annotation) is not typing.Literal:
        for argument in typing.get_args(annotation):
            yield from classes_in(argument, module)
        if inspect.isclass(annotation) and annotation.__module__.startswith("retold"):
            yield annotation


def handed_by(value):
    """The classes of what a function returns, or of a class's public fields and methods."""
    if inspect.isfunction(value):
        yield from classes_in(value.__annotations__.get("return"), value.__module__)
    for owner in getattr(value, "__mro__", ()):
        if owner.__module__.startswith("retold"):
            for name, annotation in inspect.get_annotations(owner).items():
                if name[0] != "_":
                    yield from classes_in(annotation, owner.__module__)
            for name, member in vars(owner).items():
                if name[0] != "_" or name == "__enter__":
                    function = getattr(member, "fget", None) or getattr(member, "func", member)
                    yield from handed_by(function) if inspect.isfunction(function) else ()


@pytest.mark.parametrize("name", [name for name in retold.__all__ if name != "scorers"])
def test_all_that_a_public_name_leads_to_is_public_and_documented(name):
    # A session's and a run's own annotations narrow these.
    seen, todo = {facts.RunFacts, facts.SessionFacts}, [getattr(retold, name)]
    while todo:
        if (value := todo.pop()) not in seen:
            seen.add(value)
            assert value in PUBLIC
            assert value.__doc__ and not value.__doc__.startswith(f"{value.__name__}("), value
            todo += handed_by(value)
