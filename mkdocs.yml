site_name: MegaFlow
site_dir: build/site
use_directory_urls: false  # so that the built pages open from disk
exclude_docs: hooks/
hooks:
  - docs/hooks/reference.py
  - docs/hooks/repository_links.py

theme:
  name: mkdocs
  highlightjs: false  # it would be loaded from another site

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - quick-start.md
  - Guides:
      - guides/evaluate.md
      - guides/train.md
      - guides/write-tasks.md
      - guides/deploy.md
      - guides/debug.md
  - Concepts:
      - concepts/architecture.md
      - concepts/results.md
      - concepts/recovery.md
      - concepts/checkpoints.md
      - concepts/sandboxes.md
      - concepts/images.md
      - concepts/grading.md
      - concepts/grading-in-place.md
      - concepts/models.md
      - concepts/training.md
      - concepts/fleet.md
  - Reference:
      - reference/commands.md
      - reference/settings.md
      - reference/events.md
      - reference/limits.md
      - Tasks and agents:
          - reference/tasks.md
          - reference/task-sets.md
          - reference/construction.md
          - reference/agents.md
      - Reading a run:
          - reference/status.md
          - reference/dashboard.md
          - reference/report.md
          - reference/cost.md
          - reference/export.md
          - reference/history.md
      - Training:
          - reference/client.md
          - reference/feed.md
          - reference/trainer.md
          - reference/verl.md
      - Operating:
          - reference/deployment.md
          - reference/sizing.md
          - reference/monitoring.md
          - reference/quotas.md
          - reference/alibaba.md
          - reference/instances.md
      - Measurements:
          - reference/performance.md
          - reference/learning.md
          - reference/simulate.md
  - glossary.md
