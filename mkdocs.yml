site_name: fastatlas
strict: true
use_directory_urls: false  # so that the links of a built site also work from file://
exclude_docs: "*.py*"

theme:
  name: material
  font: false  # so that the site asks no other host for anything
  features: [navigation.sections, navigation.footer, toc.integrate, content.code.copy]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc: { permalink: true }
  - pymdownx.highlight
  - pymdownx.superfences
  - mkdocs-click

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., kernels]
          options:
            docstring_options: { returns_multiple_items: false, returns_named_value: false }
            docstring_section_style: list
            extensions: [docs/reference/doctests.py]
            filters: ["!^_", "!^(state_dict|get_extra_state)$"]  # those two are torch's own
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - Tutorials:
      - tutorials/layer.md
      - tutorials/speed.md
      - tutorials/shape.md
      - tutorials/activations.md
  - Recipes:
      - recipes/choose-a-layer.md
      - recipes/own-loop.md
      - recipes/insert.md
      - recipes/train-towards-a-shape.md
      - recipes/ci.md
      - recipes/new-machine.md
      - recipes/check-a-shape.md
      - recipes/use-a-shape.md
      - recipes/choose-rows.md
      - recipes/long-runs.md
      - recipes/explore-and-steer.md
  - method.md
  - Rules, limits and formats:
      - details/layer.md
      - details/backends.md
      - details/checking.md
      - details/fitting.md
      - details/command-line.md
      - details/models.md
      - details/padding.md
      - details/training.md
  - Measurements:
      - measurements/speed.md
      - measurements/accuracy.md
      - measurements/models.md
  - Internals:
      - internals/cpu-kernels.md
      - internals/gpu-kernels.md
      - internals/speed-suite.md
  - Reference:
      - reference/layer.md
      - reference/ops.md
      - reference/checking.md
      - reference/shape.md
      - reference/models.md
      - reference/command-line.md
