site_name: kernfold
site_description: Fold a formula over all pairs of two point sets, in linear memory, with derivatives, on CPU and GPU.
site_dir: build/site
# The pages can then be read without a server.
use_directory_urls: false
strict: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }
extra_css: [style.css]

hooks: [tools/manual/pages.py]
watch: [README.md]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # GitHub's anchors, so that a link serves both.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [tools/manual/reference.py]
            docstring_style: null
            filters: ["!^_", "^__(call|getitem|matmul)__$"]
            inherited_members: true
            separate_signature: true
            line_length: 88
            show_bases: false
            show_if_no_docstring: true
            show_attribute_values: false
            show_labels: false
            show_root_toc_entry: false
            show_source: false

nav:
  - Home: index.md
  - Start:
      - tutorial.md
      - gallery.md
      - keops.md
  - Guide:
      - interface.md
      - Elementwise operations: operations.md
      - values.md
      - types.md
      - derivatives.md
      - pair-sets.md
      - pruning.md
      - high-dimension.md
      - linalg.md
      - ops.md
      - aev.md
      - inline.md
      - distributed.md
  - Frameworks:
      - torch.md
      - jax.md
      - r.md
  - What to expect:
      - accuracy.md
      - performance.md
      - platforms.md
      - guarantees.md
  - Reference:
      - reference/kernfold.md
      - reference/lazy-array.md
      - reference/pairs.md
      - reference/linalg.md
      - reference/ops.md
      - reference/inline.md
      - reference/distributed.md
      - reference/torch.md
      - reference/keops.md
  - Inside:
      - architecture.md
      - design.md
      - testing.md
