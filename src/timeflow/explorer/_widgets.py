"""Bokeh's widgets, as the page uses them."""

from collections.abc import Callable, Sequence
from typing import Any

from bokeh import models
from bokeh.layouts import row

WIDE: dict[str, Any] = {"sizing_mode": "stretch_width"}
_SNUG = ".bk-btn { padding: 4px 8px; width: 100%; }"
_PLAIN = ".bk-input::placeholder { color: inherit; opacity: 1; }"
_OFFERED = 12
_MOST_LISTED = 500  # Among more, such as genes, one types.


def text(name: str, words: str = "", *, is_html: bool = False, **style: Any) -> models.Div:
    """Make a paragraph. Users' words in it stay text, unless it `is_html`."""
    return models.Div(text=words, name=name, render_as_text=not is_html, disable_math=True, **WIDE | style)


def button(label: str, action: Callable[[], None], *, grows: bool = True) -> models.Button:
    """Make a button."""
    made = models.Button(
        label=label,
        name=label,
        margin=3,
        stylesheets=[_SNUG],
        styles={"flex": "1 1 auto" if grows else "none"},
    )
    made.on_click(lambda _: action())
    return made


class Chooser:
    """One of some names: from a list if they are few, and else by typing."""

    def __init__(self, name: str, on_choice: Callable[[str], None]) -> None:
        self._listed = models.Select(name=name, **WIDE)
        self._typed = models.AutocompleteInput(
            name=f"typed {name}",
            visible=False,
            case_sensitive=False,
            search_strategy="includes",
            min_characters=0,
            max_completions=_OFFERED,
            stylesheets=[_PLAIN],
            **WIDE,
        )
        for widget in (self._listed, self._typed):
            widget.on_change("value", lambda attr, old, new: on_choice(new) if new else None)
        self.widgets = row(self._listed, self._typed, styles={"min-width": "0"}, **WIDE)
        self._names: Sequence[str] = ()

    def show(self, names: Sequence[str], chosen: str, blank: str = "") -> None:
        """Offer some names. `blank` is what shows while none of them is `chosen`."""
        is_long = len(names) > _MOST_LISTED
        if names is not self._names:
            self._names = names
            # Enter takes the first that fits, which must be Sst and not Sstr2.
            completions = [*names[:_OFFERED], *sorted(names[_OFFERED:], key=len)]
            self._typed.update(completions=completions * is_long, visible=is_long)
            options = [("", blank)] * bool(blank) + [(name, name) for name in names]
            self._listed.update(options=[] if is_long else options, visible=not is_long)
        chosen = chosen if chosen in names else ""
        if is_long:
            self._typed.update(
                value="", placeholder=chosen or blank
            )  # While it is empty, a click lists names.
        else:
            self._listed.value = chosen
