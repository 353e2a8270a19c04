site_name: Tunery
site_dir: dist/site
use_directory_urls: false
exclude_docs: /tools/
hooks: [docs/tools/hooks.py]

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 2}

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/kernel.md
      - tutorials/model.md
      - tutorials/plugin.md
  - How-to guides:
      - how-to/pytorch.md
      - how-to/models.md
      - how-to/pipelines.md
      - how-to/gpu.md
      - how-to/inputs.md
      - how-to/shipping.md
      - how-to/exchange.md
      - how-to/service.md
      - how-to/deploy.md
      - how-to/team.md
      - how-to/dashboard.md
      - how-to/develop.md
  - Reference:
      - reference.md
      - Commands: generated/commands.md
      - Python: generated/python.md
      - REST: generated/rest.md
      - Rules and their hints: generated/hints.md
      - Settings and GPUs: generated/settings.md
      - reference/workloads.md
      - reference/patterns.md
      - reference/models.md
      - reference/calls.md
      - reference/plugins.md
      - reference/emulator.md
      - reference/glossary.md
  - Explanation:
      - architecture.md
      - explanation/compiler.md
      - explanation/search.md
      - explanation/checks.md
      - explanation/security.md
  - This release:
      - status.md
      - performance.md
      - changelog.md
