# The manual as a site. `./dev docs` builds it.
site_name: Reflexd
site_description: A gRPC server for robot policies
site_dir: build/site
use_directory_urls: false
strict: true

theme:
  name: readthedocs
  highlightjs: false  # The reader's browser would fetch it from another host.
extra_css: [site.css]
hooks: [tools/docs_hooks.py]

# Under `strict`, each warning fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - Start:
      - install.md
      - tutorial.md
      - concepts.md
  - Guides:
      - serving.md
      - convert.md
      - robots.md
      - guards.md
      - python.md
      - cpp.md
      - cameras.md
      - ros2.md
      - same-computer.md
      - triton.md
      - openpi.md
      - lifecycle.md
      - rollouts.md
      - a-robot-fell.md
      - normalization.md
      - training.md
      - learning.md
      - exports.md
      - operating.md
      - security.md
      - replicas.md
      - kubernetes.md
      - gpu.md
  - Reference:
      - api.md
      - server.md
      - reflexctl.md
      - models.md
      - robot-description.md
      - onnx.md
      - onnx-operators.md
      - layers.md
      - normalization-rules.md
      - training-rules.md
      - learning-rules.md
      - ppo-and-sac.md
      - recordings.md
      - replay.md
      - export-formats.md
      - limits.md
      - performance.md
      - reliability.md
      - CHANGELOG.md
  - Development:
      - CONTRIBUTING.md
      - architecture.md
      - cuda-backend.md
      - library.md
