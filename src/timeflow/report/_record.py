"""Say how a result came about, so that it can be made again."""

import platform
from collections.abc import Mapping
from importlib import metadata

import pandas as pd

from timeflow.report._page import Section

_PACKAGES = ("sc-timeflow", "anndata", "numpy", "scipy", "pandas", "numba", "torch", "zuko", "flowutils")


def record_section(command: str, seconds: Mapping[str, float], settings: Mapping[str, object]) -> Section:
    """List the command, the steps with their times, the settings and the versions.

    Nested settings, such as a tool's entry in ``uns``, are spelled out. Their arrays and tables are left out.
    """
    versions = [f"{package} {metadata.version(package)}" for package in _PACKAGES]
    return (
        Section("Steps, settings and versions")
        .facts({"Command": command, "Versions": [*versions, f"Python {platform.python_version()}"]})
        .table(pd.DataFrame(seconds.items(), columns=["step", "seconds"]).round(1), "Steps")
        .table(pd.DataFrame(_plain(settings).items(), columns=["setting", "value"]), "Settings", folded=True)
    )


def _plain(settings: Mapping[str, object], prefix: str = "") -> dict[str, str]:
    plain: dict[str, str] = {}
    for name, value in settings.items():
        if isinstance(value, Mapping):
            plain |= _plain(value, f"{prefix}{name}: ")
        elif value is not None and pd.api.types.is_scalar(value):
            plain[prefix + name] = str(value)
        elif isinstance(value, list) and value:
            plain[prefix + name] = ", ".join(map(str, value[:50])) + (", …" if len(value) > 50 else "")
    return plain
