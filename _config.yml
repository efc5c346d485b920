title: eyelib
author: the eyelib contributors
copyright: "2026"
only_build_toc_files: true

# eyelib.book.build runs the notebooks through papermill, so Jupyter Book must not run them again.
execute:
  execute_notebooks: "off"

bibtex_bibfiles:
  - references.bib

# The one place for the repository's address. With it, each chapter's page gets a way to Colab.
repository:
  url: ""

launch_buttons:
  binderhub_url: ""

html:
  extra_footer: Teaching and research software. Not a medical device. Prose under CC BY 4.0, code under MIT.

sphinx:
  extra_extensions:
    - eyelib.book.build
    - sphinx-mathjax-offline
    - sphinx.ext.autodoc
  config:
    nb_merge_streams: true
    nb_output_stderr: error  # a stray warning in a chapter fails the build
    myst_heading_anchors: 2
    default_role: literal
    add_module_names: false
    autodoc_member_order: bysource
    autodoc_typehints: none
    autodoc_preserve_defaults: true
    autodoc_inherit_docstrings: false
    toc_object_entries: false
    html_static_path: [_static]
    html_css_files: [book.css]
