"""Renders the report: one HTML file that loads nothing from elsewhere."""

from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from kfvision.release.policy import HEADLINES
from kfvision.reports.confusions import confusion_matrix
from kfvision.reports.curves import drawn_curves
from kfvision.reports.gallery import Picture
from kfvision.tasks.figures import is_telling
from kfvision.training.curves import Point

_LISTED_FILES, _OPEN_ROWS = 200, 20


def render_report(
    summary: Mapping[str, Any],
    pictures: Sequence[Picture],
    curves: Sequence[Point],
    confusions: list[tuple[str, str]],
    times: Mapping[str, float],
) -> str:
    """`summary` has the parts of `kfvision run --json`."""
    environment = Environment(
        loader=PackageLoader("kfvision.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(listed_files=_LISTED_FILES, open_rows=_OPEN_ROWS)
    classes = len(summary["dataset"]["classes"])
    return environment.get_template("report.html.j2").render(
        summary,
        metrics={name: value for name, value in summary["metrics"].items() if is_telling(name, classes)},
        headline=HEADLINES[summary["gate"]["outcome"]],
        classes=_weakest_first(summary["per_class"], (summary["gate"]["comparison"] or {}).get("classes", {})),
        pictures=pictures,
        curves=drawn_curves(curves, classes),
        matrix=confusion_matrix(confusions) if confusions else None,
        times=times,
    )


def _weakest_first(
    per_class: Mapping[str, Mapping[str, float]], compared: Mapping[str, Mapping[str, float]]
) -> list[tuple[str, Mapping[str, float], float | None]]:
    """Each class's name, figures and gain on the champion. The largest losses lead, and then the lowest figures."""
    gains = {name: one["challenger"] - one["champion"] for name, one in compared.items()}

    def weakness(name: str) -> tuple[float, float]:
        shares = [value for value in per_class[name].values() if isinstance(value, float)]
        return min(gains.get(name, 0), 0), min(shares, default=0)

    return [(name, per_class[name], gains.get(name)) for name in sorted(per_class, key=weakness)]
