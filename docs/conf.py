"""Sphinx's settings, for `make docs`."""

from spatial_hash import __version__

project = "torch-spatial-hash"
release = __version__
html_theme = "furo"
html_show_copyright = False
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
# Dashes only, which Sphinx puts after each argument.
smartquotes_action = "D"
nitpicky = True
nitpick_ignore = [("py:class", "torch.Tensor")]

default_role = "literal"
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_default_options = {"exclude-members": "extra_repr, register_parameter"}
napoleon_use_ivar = True
# A list of named results, as for arguments.
napoleon_custom_sections = [("Results", "params_style")]
