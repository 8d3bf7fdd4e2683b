"""Makes the site show a docstring's "Example:" as code. Its parser, griffe, does so only for "Examples:"."""

import re

import griffe


class Doctests(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(r"^Example:$", "Examples:", obj.docstring.value, flags=re.MULTILINE)
