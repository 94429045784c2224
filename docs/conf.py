"""Sphinx's settings. `make docs` builds the site and runs the tutorials, with no network."""

import os
import sys

import timeflow

project = "TimeFlow"
author = "The TimeFlow developers"
copyright = author
release = version = timeflow.__version__

extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
    "sphinx.ext.viewcode",
]
exclude_patterns = ["_build", "**/.ipynb_checkpoints"]
default_role = "literal"
myst_heading_anchors = 3
myst_fence_as_directive = ["math"]  # GitHub draws these fences too.

autodoc_typehints = "none"  # The docstrings say in words what each parameter takes.
autodoc_default_options = {"members": True, "member-order": "bysource"}
templates_path = ["_templates"]
napoleon_google_docstring = False
napoleon_use_rtype = False
napoleon_custom_sections = [("Returns", "notes_style")]

nb_execution_mode = "force"
nb_execution_in_temp = True
nb_execution_timeout = 300
nb_execution_raise_on_error = True
nb_execution_show_tb = True
nb_output_stderr = "remove"
nb_merge_streams = True
if "TIMEFLOW_CACHE" not in os.environ:
    nb_execution_excludepatterns = ["cytometry.ipynb", "rna.ipynb", "time_course.ipynb"]
    print("Three tutorials are not run: they need TIMEFLOW_CACHE, a folder for public data.", file=sys.stderr)

html_theme = "sphinx_book_theme"
html_title = project
html_theme_options = {"home_page_in_toc": True, "navbar_persistent": []}
html_static_path = ["_static"]
html_css_files = ["tables.css"]
