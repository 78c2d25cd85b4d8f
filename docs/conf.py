"""Sphinx's settings for `make docs`. Any warning, such as a broken link, fails the build."""

from importlib.metadata import version as installed_version

project = html_title = "lightning_data_kit"
release = installed_version(project)

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
templates_path = ["site"]
myst_heading_anchors = 4

default_role = "py:obj"
autodoc_typehints = "none"
autodoc_member_order = "bysource"
add_module_names = False
napoleon_use_ivar = True


def link_to_included_page(app, relative_path, parent_docname, content):
    """The README links to a file outside this folder, which a page of the site includes."""
    content[0] = content[0].replace("](CONTRIBUTING.md)", "](docs/contributing.md)")


def setup(app):
    app.connect("include-read", link_to_included_page)
