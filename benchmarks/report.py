"""A benchmark's results, as a table for people and as JSON."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from statistics import median
from typing import Any


@dataclass(frozen=True)
class Row:
    measure: str
    unit: str
    samples: Sequence[float]
    """One for each round. The median is the figure, and the range is its spread."""
    detail: str = ""
    at_least: float | None = None
    at_most: float | None = None

    def plain(self) -> dict[str, Any]:
        figure, target, met = median(self.samples), None, None
        if self.at_least is not None:
            target, met = f"≥ {self.at_least:.3g}", figure >= self.at_least
        elif self.at_most is not None:
            target, met = f"≤ {self.at_most:.3g}", figure <= self.at_most
        fields = {key: value for key, value in asdict(self).items() if not key.startswith("at_")}
        return fields | {"median": figure, "target": target, "met": met}


def table(rows: Iterable[dict[str, Any]]) -> str:
    """Markdown, which reads well enough in a terminal too."""
    lines = [["Measure", "Median", "Range", "Target", "Detail"]]
    for row in rows:
        samples = row["samples"]
        lines.append(
            [
                row["measure"],
                f"{row['median']:.3g} {row['unit']}".replace(" %", "%").strip(),
                f"{min(samples):.3g} to {max(samples):.3g}" if len(samples) > 1 else "",
                f"{row['target']}, {'met' if row['met'] else 'missed'}" if row["target"] else "",
                row["detail"],
            ]
        )
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def main(measure: Callable[[], Iterable[Row]], description: str | None = None) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--json", action="store_true", help="print the rows as JSON")
    as_json = parser.parse_args().json
    rows = []
    for row in measure():
        rows.append(row.plain())
        # A part can take half an hour, and one that is stopped should not lose what it measured.
        print(" ".join(table(rows[-1:]).splitlines()[-1].split()), file=sys.stderr)
    print(json.dumps(rows) if as_json else table(rows))
