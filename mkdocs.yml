site_name: nbkit
site_description: A microscope for local language models, in a notebook cell.
strict: true
use_directory_urls: false
exclude_docs: "*.py\n__pycache__/"
hooks: [docs/site_pages.py]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/runtime_docstrings.py]
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            filters: ["!^_"]
            inherited_members: true
            members_order: source
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_source: false
            show_symbol_type_heading: true

nav:
  - Start:
      - Overview: index.md
      - magics.md
      - python.md
      - saving.md
      - from-ai.md
      - scripts.md
      - hosting.md
  - Guides:
      - See why a model answered so:
          - attribution.md
          - samples.md
          - beams.md
          - exploring.md
          - inside.md
          - comparing.md
          - thinking.md
      - Get answers a program can use:
          - constraints.md
          - tools.md
          - requests.md
          - tables.md
          - control-tokens.md
      - Measure a model:
          - evaluating.md
          - experiments.md
          - metrics.md
          - perplexity.md
          - lm-eval.md
          - bench.md
      - Work with images, sound and vectors:
          - images.md
          - simit.md
          - vision.md
          - embeddings.md
          - speech.md
      - Choose where it runs:
          - engines.md
          - families.md
          - adapters.md
          - quark.md
          - sources.md
          - servers.md
  - Reference:
      - API:
          - reference/index.md
          - reference/models.md
          - reference/options.md
          - reference/answers.md
          - reference/analyses.md
          - reference/inside.md
          - reference/media.md
          - reference/metrics.md
          - reference/simit.md
          - reference/plugin.md
      - methods.md
      - limits.md
      - performance.md
      - formats.md
      - CHANGELOG.md
  - Contribute:
      - CONTRIBUTING.md
      - architecture.md
      - plugins.md
      - testing.md
