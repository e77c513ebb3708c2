site_name: coremill
site_description: From a checkpoint to a feature in an iPhone or Mac app
site_dir: build/site
strict: true
validation: { omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn }
theme:
  name: material
  font: false # so that a page fetches nothing from elsewhere
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }
markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }
nav:
  - Start:
      - Overview: index.md
      - Tutorial: tutorial.md
      - Status: status.md
  - Guides:
      - guides/convert.md
      - guides/compress.md
      - guides/check.md
      - guides/chat.md
      - guides/typed-replies.md
      - guides/search.md
      - guides/transcribe.md
      - guides/ocr.md
      - guides/speak.md
      - guides/decide.md
      - guides/serve.md
      - guides/app.md
  - Reference:
      - Look up:
          - reference/models.md
          - reference/commands.md
          - reference/python.md
          - reference/swift.md
          - reference/server.md
          - reference/limits.md
          - reference/performance.md
      - Converting:
          - reference/conversion.md
          - reference/checkpoints.md
          - reference/compression.md
          - reference/eval.md
          - reference/anemll.md
      - Checking:
          - reference/verify.md
          - reference/lint.md
          - reference/lint-rules.md
          - reference/engines.md
          - reference/mac.md
      - Tasks:
          - reference/text.md
          - reference/embedding.md
          - reference/transcription.md
          - reference/whisper.md
          - reference/qwen3-asr.md
          - reference/vision.md
          - reference/plapre.md
          - reference/d1a.md
      - For host authors:
          - reference/writing-a-host.md
          - reference/bundle-format.md
  - Internals:
      - architecture.md
      - adding-a-model.md
