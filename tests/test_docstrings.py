"""Every public docstring gives its arguments, its result and an example that prints what it says.

The public names are found from each package's `__all__`, so a new one is checked with no change here.
"""

import dataclasses
import doctest
import functools
import importlib
import importlib.util
import inspect
import re

import pytest
import torch

import fastatlas

MODULES = ("fastatlas", "fastatlas.ops", "fastatlas.plots", "fastatlas.reference", "fastatlas.sklearn")
# Overrides of methods that PyTorch documents.
FRAMEWORK_METHODS = {"extra_repr", "get_extra_state", "set_extra_state", "state_dict"}
# Users get these classes from a function, and never call their constructors.
ONLY_RETURNED = {"InsertedAtlas", "LossRecord"}
SLOW = {"benchmark", "BenchmarkReport", "BenchmarkReport.to_dict"}  # their examples time a layer


def function_of(member):
    """The function behind a method or a property. Any other member is returned as it is."""
    if isinstance(member, property):
        return member.fget
    if isinstance(member, functools.cached_property):
        return member.func
    return getattr(member, "__func__", member)


def methods_and_properties(cls):
    """By name, the public ones that this project wrote, inherited ones included."""
    found = {}
    for name in dir(cls):
        if name.startswith("_") or name in FRAMEWORK_METHODS:
            continue
        function = function_of(inspect.getattr_static(cls, name))
        if inspect.isfunction(function) and function.__module__.startswith("fastatlas."):
            found[name] = function
    return found


def find_public():
    """Each public function, class, method and property, by its name below `fastatlas`."""
    found = {}
    for module in map(importlib.import_module, filter(importlib.util.find_spec, MODULES)):
        for short_name in module.__all__:
            value = getattr(module, short_name)
            if inspect.ismodule(value):
                assert value.__name__ in MODULES
                continue
            name = f"{module.__name__}.{short_name}".removeprefix("fastatlas.")
            found[name] = value
            if inspect.isclass(value):
                found |= {f"{name}.{key}": member for key, member in methods_and_properties(value).items()}
    return found


PUBLIC = find_public()


def docstring(name):
    """Its own docstring, and never that of a base class."""
    return inspect.cleandoc(PUBLIC[name].__doc__ or "")


def section(text, title):
    """The lines below a heading such as "Args:", or "" if there is none."""
    found = re.search(rf"^{title}:\n((?:    .*\n|\n)+)", text + "\n", re.MULTILINE)
    return found[1] if found else ""


def entries(text, title):
    """What stands before the colon of each `name: text` entry in a section."""
    first_lines = re.findall(r"^    (\S.*)", section(text, title), re.MULTILINE)
    return [line.partition(": ")[0].lstrip("*") for line in first_lines]


def fields(value):
    """The public fields of a named tuple or a dataclass. None for anything else."""
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value) if not field.name.startswith("_")]
    return getattr(value, "_fields", None)


def parameters(value):
    """The names that a caller can give. A leading underscore marks one that is ignored or internal."""
    names = inspect.signature(value).parameters
    return [name for name in names if name not in ("self", "cls") and not name.startswith("_")]


def test_the_search_finds_each_kind_of_name():
    kinds = {"train", "ops.gate", "reference.gate", "plots.nerve", "AtlasLoss", "Nerve.triangles"}
    kinds |= {f"AtlasAutoencoder.{name}" for name in ("forward", "encode", "initialized", "from_pretrained")}
    assert kinds | SLOW <= set(PUBLIC)
    assert not {"AtlasAutoencoder.to", "AtlasLoss.index"} & set(PUBLIC)


@pytest.mark.parametrize("name", PUBLIC)
def test_each_argument_or_field_has_its_own_entry(name):
    text, value = docstring(name), PUBLIC[name]
    if fields(value) is not None:
        assert set(fields(value)) <= set(entries(text, "Attributes"))
    else:
        expected = [] if name in ONLY_RETURNED else parameters(value)
        assert sorted(entries(text, "Args")) == sorted(expected)
    assert all(entry.isidentifier() for entry in entries(text, "Attributes"))


@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if not inspect.isclass(value)])
def test_the_result_is_described_if_there_is_one(name):
    has_result = inspect.signature(PUBLIC[name]).return_annotation not in (None, "None")
    assert bool(section(docstring(name), "(?:Returns|Yields)")) == has_result


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] if name in SLOW else []) for name in PUBLIC]
)
def test_the_example_runs_and_prints_what_it_says(name, tmp_path, monkeypatch):
    """A reader can paste it after `import torch` and `import fastatlas`."""
    text = docstring(name)
    assert ">>> " in section(text, "Examples?")
    assert "+SKIP" not in text

    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    imported = {"torch": torch, "fastatlas": fastatlas}
    example = doctest.DocTestParser().get_doctest(text, imported, name, None, None)
    assert not doctest.DocTestRunner(verbose=False).run(example).failed
