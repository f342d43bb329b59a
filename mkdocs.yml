site_name: Mixtura
site_description: Gaussian mixture models for Python and the command line
site_dir: build/site
use_directory_urls: false  # The site can then be opened without a web server.
strict: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # It is loaded from a third-party server. Pygments highlights the code instead.

extra_css:
  - extra.css

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true  # The theme has no Pygments stylesheet.
  - pymdownx.superfences
  - toc:
      permalink: true

hooks:
  - scripts/mkdocs_hooks.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true  # The signature is rendered only below a heading.
            show_source: false

nav:
  - Overview: index.md
  - Getting started:
      - installation.md
      - tutorial.md
      - gaussian-mixture-models.md
      - migration.md
  - Fitting:
      - model-selection.md
      - missing-values-and-outliers.md
      - recorded-data.md
      - many-columns.md
      - weights-and-labels.md
      - variational-bayes.md
  - Using a model:
      - conditioning-and-regression.md
      - anomaly-detection.md
      - bootstrap.md
      - plotting.md
  - Scaling:
      - large-data.md
      - online-learning.md
  - Shell and files:
      - command.md
      - file-formats.md
  - Reference:
      - api.md
      - algorithms.md
      - troubleshooting.md
      - guarantees.md
      - benchmarks.md
      - changelog.md
  - Development:
      - architecture.md
      - design-decisions.md
      - contributing.md
