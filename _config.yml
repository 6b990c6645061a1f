# Build the book with `python run.py book`, which executes the chapters before it calls Jupyter Book.
title: voxbook
author: the voxbook authors
copyright: "2027"
only_build_toc_files: true
exclude_patterns: [".venv*", _build, "**.ipynb_checkpoints"]

execute:
  execute_notebooks: "off"

parse:
  myst_enable_extensions: [colon_fence, dollarmath]

sphinx:
  extra_extensions: [sphinx-mathjax-offline, sphinx.ext.autodoc, sphinx.ext.napoleon]
  local_extensions:
    staged_only: tools
  config:
    autodoc_member_order: bysource
    autodoc_preserve_defaults: true
    autodoc_typehints: none
    add_module_names: false
    default_role: code
    autodoc_inherit_docstrings: false
    napoleon_custom_sections: [[Attributes, params_style]]
    napoleon_use_param: false
    myst_heading_anchors: 3
    nb_render_markdown_format: myst
    nb_merge_streams: true
    nb_ipywidgets_js: {}
    html_theme_options:
      navbar_persistent: []
      use_download_button: false
