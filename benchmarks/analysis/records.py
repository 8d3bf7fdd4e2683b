"""Keeping a result, and its table in the docs."""

import json
from collections.abc import Sequence

from benchmarks import docs, machine


def record(name: str, header: Sequence[str], lines: Sequence[Sequence[object]]) -> None:
    where = machine.describe()
    results = {"machine": where, "results": [dict(zip(header, line, strict=True)) for line in lines]}
    (machine.RESULTS / f"{name}.json").write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    table = "{hardware}, torch {torch}, commit {commit}:\n\n".format(**where) + docs.table(header, lines)
    docs.replace_section(name, table)
    print(table)
