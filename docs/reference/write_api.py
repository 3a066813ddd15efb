"""Write api.md from the signatures and docstrings of the public names. Run it after changing one."""

import importlib
import inspect
import re
from annotationlib import Format
from functools import cached_property
from pathlib import Path

MODULES = (
    "sr_moo",
    "sr_moo.problems",
    "sr_moo.evaluation",
    "sr_moo.operators",
    "sr_moo.space",
    "sr_moo.networks",
    "sr_moo.reports",
)
RESULTS = ("comparison.result.Comparison", "training.result.TrainResult", "inference.scoring.Scores")
INTRODUCTION = """# Reference: the API

`python docs/reference/write_api.py` writes this page from the source. `sr-moo search --help` lists the `settings`.
"""


def format_signature(name, value):
    """Format the signature without annotations, which differ in form between versions of Python."""
    signature = inspect.signature(value, annotation_format=Format.FORWARDREF)
    parameters = [item.replace(annotation=item.empty) for item in signature.parameters.values() if item.name != "self"]
    text = str(signature.replace(parameters=parameters, return_annotation=signature.empty))
    text = re.sub(r"<function .*?>|<factory>", "...", text)
    return name + re.sub(r"\(DenseBlocks\(.*?\)\),\)", "(DenseBlocks(),)", text)


def get_docstring(value):
    return inspect.cleandoc(vars(value).get("__doc__") or "" if inspect.isclass(value) else value.__doc__ or "")


def format_entry(name, value):
    form = name if getattr(value, "_is_protocol", False) else format_signature(name, value)
    lines = [f"### {name}", "", "```text", form, "```", "", get_docstring(value)]
    members = sorted(vars(value).items()) if inspect.isclass(value) else ()
    documented = []
    for member, item in members:
        item = getattr(item, "__func__", item)
        if (
            not member.startswith("_")
            and isinstance(item, property | cached_property | type(format_entry))
            and item.__doc__
        ):
            form = format_signature(member, getattr(value, member)) if inspect.isfunction(item) else member
            documented.append(f"- `{form}`: {' '.join(get_docstring(item).split())}")
    return re.sub(r"\n{3,}", "\n\n", "\n".join([*lines, "", *documented])).strip()


def render_page():
    parts, seen = [INTRODUCTION.strip()], set()
    for module in map(importlib.import_module, MODULES):
        parts.append(f"## {module.__name__}")
        for name in module.__all__:
            value = getattr(module, name)
            if (inspect.isclass(value) or inspect.isfunction(value)) and value not in seen:
                seen.add(value)
                is_error = inspect.isclass(value) and issubclass(value, Exception)
                parts.append(f"### {name}\n\n{get_docstring(value)}" if is_error else format_entry(name, value))
    parts.append("## Other results")
    for module_name, _, name in (item.rpartition(".") for item in RESULTS):
        parts.append(format_entry(name, getattr(importlib.import_module(f"sr_moo.{module_name}"), name)))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(render_page(), encoding="utf-8")
