# `make docs` builds this into build/site. Paths are the repository's: see tools/site.py.
site_name: steadyrun
site_description: Keep your own PyTorch loop. Kill it, run it again, and it ends with the same bits.
site_dir: build/site
strict: true
hooks: [tools/site.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, examples, src]

nav:
  - Home: README.md
  - Start:
      - docs/tutorial.md
      - docs/run.md
      - docs/lightning.md
      - docs/transformers.md
      - docs/recipes.md
  - Train:
      - docs/state.md
      - docs/data.md
      - docs/metrics.md
      - docs/config.md
      - docs/changes.md
  - Trust it:
      - docs/check.md
      - docs/divergence.md
      - docs/promises.md
  - Scale up:
      - docs/clusters.md
      - docs/process-count.md
      - docs/mirror.md
      - docs/sweeps.md
  - Use the results:
      - docs/command.md
      - docs/weights.md
      - docs/moving-runs.md
  - Look up:
      - docs/from-utils.md
      - docs/format.md
      - docs/performance.md
      - CHANGELOG.md
  - API reference:
      - Overview: docs/reference.md
  - Development:
      - docs/architecture.md
      - CONTRIBUTING.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # or every visit would fetch them from Google
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - search.highlight
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: material/weather-night, name: Switch to dark }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: material/weather-sunny, name: Switch to light }

extra_css: [docs/site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # GitHub's anchors, so that one link serves both.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search:
      separator: '[\s\-.,:=()\[\]"`/]+' # so that `cosine_lr` finds `sr.optim.cosine_lr`
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false
            docstring_style: null
            extensions: [tools/docstrings.py]
            filters: ["!^_"]
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: true
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
