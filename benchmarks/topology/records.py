"""Results, saved as they arrive and then written into the docs."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks import docs, machine

Record = dict[str, Any]


def collect(name: str, records: Iterable[Record], folder: Path) -> list[Record]:
    """Write a JSON line about the machine, then one for each record, so a broken run keeps its start."""
    folder.mkdir(parents=True, exist_ok=True)
    done = []
    with (folder / f"{name}.jsonl").open("w", encoding="utf-8") as file:
        print(json.dumps({"machine": machine.describe()}), file=file)
        for record in records:
            print(json.dumps(record), file=file, flush=True)
            done.append(record)
    return done


def publish(name: str, markdown: str, folder: Path) -> None:
    """Print a table. Only a run that is recorded in the repository goes into the docs."""
    about = machine.describe()
    markdown += (
        f"\n\n{about['hardware']}, {about['cores']} cores, torch {about['torch']}, commit {about['commit']}."
    )
    print(markdown)
    if folder.resolve() == machine.RESULTS.resolve():
        docs.replace_section(name, markdown)
