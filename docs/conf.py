"""The manual as a site. From the repository's root: sphinx-build -W -c docs . site"""

project = "mechkit"
extensions = ["myst_parser"]
html_theme = "furo"
html_title = "mechkit"
root_doc = "index"
include_patterns = ["index.rst", "*.md", "docs/*.md", "experiments/*/*.md"]
smartquotes = False  # it would make a dash of the hyphens of --chat
html_extra_path = ["llms.txt"]
myst_heading_anchors = 3
# A link to a recipe or a notebook becomes a download.
suppress_warnings = ["misc.highlighting_failure"]
