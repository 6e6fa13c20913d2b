site_name: continual-jax
theme: readthedocs
strict: true
nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Task-order sweeps:
      - Running sweeps: sweeps.md
      - Methods: methods.md
      - Data: data.md
      - sweep_orders: sweep-orders.md
      - Library: library.md
      - Reports: reports.md
      - Run directories: run-directories.md
      - Performance: performance.md
  - Casper:
      - Store: casper.md
      - Store format: casper-format.md
  - Results: results.md
  - API reference: api.md
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_root_heading: true
            heading_level: 2
