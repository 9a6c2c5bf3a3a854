site_name: cb_transformers
site_description: Concept bottleneck models as ordinary Hugging Face models.
use_directory_urls: false  # so that the built site opens from a folder
exclude_docs: steering.json  # the points of steering.png, to which the benchmark adds

nav:
  - index.md
  - Tutorials:
      - text-classifier.md
      - language-model.md
      - image-classifier.md
  - Guides:
      - data.md
      - concepts.md
      - training.md
      - describing.md
      - explaining.md
      - correcting.md
      - auditing.md
      - sharing.md
      - serving.md
      - scaling.md
  - Background:
      - how-it-works.md
      - results.md
  - Reference:
      - api.md
      - commands.md
  - contributing.md

theme:
  name: material
  font: false  # or each page would fetch one from Google
  features: [navigation.sections, navigation.footer, content.code.copy]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

hooks: [mkdocs_hooks.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            docstring_options:
              warn_unknown_params: false  # a config's fields are inherited, and `**options` stands for many
              warn_missing_types: false
            docstring_section_style: list
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
