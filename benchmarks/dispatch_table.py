"""Writes the table of `fastatlas/ops/dispatch.py` into the manual: `python -m benchmarks.dispatch_table`."""

from benchmarks import docs
from fastatlas.ops.dispatch import RULES


def markdown() -> str:
    return docs.table(["If", "What runs", "Reason"], [(rule.when, rule.runs, rule.why) for rule in RULES])


if __name__ == "__main__":
    docs.replace_section("dispatch", markdown())
