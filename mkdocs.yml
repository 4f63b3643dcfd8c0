site_name: jaxfit
site_description: Fit thousands to millions of curves at once, on JAX.
use_directory_urls: false  # so that site/index.html opens without a server
exclude_docs: |
  *.py
  __pycache__/
theme:
  name: mkdocs
  highlightjs: false  # which every page would load from the network
  navigation_depth: 3
validation:  # with --strict, each of these fails the build
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Five jobs: index.md
  - Data:
      - fitting.md
      - catalogs.md
      - command.md
      - scale.md
      - screens.md
      - scipy.md
  - Fits:
      - models.md
      - parameters.md
      - periods.md
      - noise.md
      - mixture.md
  - Results:
      - status.md
      - uncertainty.md
      - pictures.md
  - Speed and accuracy:
      - gpu.md
      - performance.md
      - accuracy.md
  - reference.md
  - Developing:
      - architecture.md
      - extending.md
