"""A page of sections, each a sequence of paragraphs, figures and tables."""

import base64
import io
import platform
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, Self

import jinja2
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

_DOUBTS = "What to doubt"
_PACKAGES = ("sc-timeflow", "anndata", "numpy", "scipy", "pandas", "numba", "torch", "zuko", "flowutils")
_DPI, _PRINT_DPI = 180, 300  # In vector files, only clouds of cells are pixels.
_CSS_DPI = 120
_MOST_ROWS = 2_000


@dataclass
class Section:
    """A heading and what follows it. All text is shown as it is written, never read as HTML."""

    title: str
    blocks: list[dict[str, Any]] = field(default_factory=list)

    def text(self, text: str) -> Self:
        """Add a paragraph."""
        return self._add("text", text=text)

    def warning(self, text: str) -> Self:
        """Add a paragraph that stands out."""
        return self._add("warning", text=text)

    def facts(self, facts: Mapping[str, object]) -> Self:
        """Add names, each with a value beside it."""
        return self._add("facts", facts={name: _shown(value) for name, value in facts.items()})

    def table(self, table: pd.DataFrame, caption: str = "", *, folded: bool = False) -> Self:
        """Add a table, without its index. A `folded` one shows only its caption until it is clicked."""
        if len(table) > _MOST_ROWS:
            caption = f"{caption} (the first {_MOST_ROWS:,} of {len(table):,} rows)"
        return self._add(
            "table",
            caption=caption,
            folded=folded,
            columns=[(name, pd.api.types.is_numeric_dtype(column)) for name, column in table.items()],
            rows=[list(map(_shown, row)) for row in table.head(_MOST_ROWS).itertuples(index=False)],
        )

    def plot(self, caption: str, draw: Callable[..., Any], *arguments: Any, **options: Any) -> Self:
        """Add the figure of a function of ``tf.pl``. If the data do not allow it, the page says why."""
        try:
            axes = draw(*arguments, **options, show=False)
        except ValueError as error:
            return self.warning(f"A figure is left out. {error}")
        figure = np.ravel(axes)[0].figure.figure
        plt.close(figure)
        png = base64.b64encode(_png(figure)).decode()
        width = round(figure.get_figwidth() * _CSS_DPI)
        return self._add("figure", caption=caption, png=png, width=width, figure=figure)

    def _add(self, kind: str, **content: Any) -> Self:
        self.blocks.append({"kind": kind, **content})
        return self


def _png(figure: Figure) -> bytes:
    """Draw a figure once, where ``savefig`` would draw it twice to lay it out."""
    figure.set_dpi(_DPI)
    FigureCanvasAgg(figure).print_png(image := io.BytesIO(), pil_kwargs={"compress_level": 3})
    return image.getvalue()


@dataclass
class Page:
    """A report that needs no network, no scripts and no other files.

    Its sections of doubts become one, in the place of the first, with each message once. An empty section is
    left out.
    """

    title: str
    summary: str
    sections: list[Section] = field(default_factory=list)

    def __post_init__(self) -> None:
        shown: dict[object, Section] = {}
        for section in self.sections:
            if section.title != _DOUBTS:
                shown[len(shown)] = section
                continue
            blocks = shown.setdefault(_DOUBTS, Section(_DOUBTS)).blocks
            said = [block for earlier in shown.values() for block in earlier.blocks]
            blocks += [block for block in section.blocks if block not in said]
        self.sections = [section for section in shown.values() if section.blocks]

    def html(self) -> str:
        """Render the page."""
        templates = jinja2.Environment(
            loader=jinja2.PackageLoader("timeflow.report", "."),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        return templates.get_template("page.html").render(page=self)

    def save(self, path: str | Path) -> None:
        """Write the page."""
        Path(path).write_text(self.html(), encoding="utf-8")

    def save_figures(self, folder: str | Path, suffix: str = "pdf") -> list[Path]:
        """Write each figure as a ``"pdf"`` or ``"svg"`` file, with editable text, named by its section."""
        figures: dict[str, list[Figure]] = {}
        for section in self.sections:
            name = re.sub(r"\W+", "-", section.title.casefold()).strip("-")
            figures.setdefault(name, []).extend(own["figure"] for own in section.blocks if "figure" in own)
        Path(folder).mkdir(exist_ok=True)
        written = []
        with plt.rc_context({"pdf.fonttype": 42, "svg.fonttype": "none"}):
            for name, own in figures.items():
                for number, figure in enumerate(own, 1):
                    written.append(Path(folder, f"{name}-{number}.{suffix}"))
                    figure.savefig(written[-1], dpi=_PRINT_DPI)
        return written


def doubt_section(messages: Iterable[str], opening: str = "") -> Section:
    """List what speaks against a result, such as the messages of :func:`timeflow.get.doubts`."""
    section = Section(_DOUBTS)
    if opening:
        section.text(opening)
    for message in dict.fromkeys(messages):
        section.warning(message)
    return section


def record_section(command: str, seconds: Mapping[str, float], settings: Mapping[str, object]) -> Section:
    """List the command, the steps with their times, the settings and the versions.

    Nested settings, such as a tool's ``params``, are spelled out. Their arrays and tables are left out.
    """
    versions = [f"{package} {metadata.version(package)}" for package in _PACKAGES]
    return (
        Section("Steps, settings and versions")
        .facts({"Command": command, "Versions": [*versions, f"Python {platform.python_version()}"]})
        .table(pd.DataFrame(seconds.items(), columns=["step", "seconds"]).round(1), "Steps")
        .table(pd.DataFrame(_plain(settings), columns=["setting", "value"]), "Settings", folded=True)
    )


def _plain(settings: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _plain(value, f"{prefix}{name}: ")
        elif value is not None and pd.api.types.is_scalar(value):
            yield prefix + name, str(value)
        elif isinstance(value, list) and value:
            yield prefix + name, ", ".join(map(str, value[:50])) + ", …" * (len(value) > 50)


def listed(items: list[str]) -> str:
    """Join names as a sentence does."""
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def spaced(table: pd.DataFrame) -> pd.DataFrame:
    """Head a table's columns with words."""
    return table.rename(columns=lambda name: name.replace("_", " "))


def _shown(value: object) -> str:
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, int | np.integer):
        return f"{value:,}"
    if isinstance(value, float | np.floating):
        return "" if np.isnan(value) else format(value, ",.0f" if abs(float(value)) >= 100 else ".3g")
    if isinstance(value, list | tuple | np.ndarray):
        return ", ".join(map(_shown, value))
    return str(value)
