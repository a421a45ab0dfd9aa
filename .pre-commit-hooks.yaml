- id: vime-lint
  name: vime lint
  description: Report every mistake in the changed specs.
  language: python
  entry: vime lint
  # Fragments for `extends` live in subfolders, and are no jobs of their own.
  files: ^specs/[^/]+\.ya?ml$
  require_serial: true # names must be unique across all the specs of one call
- id: vime-compile-check
  name: vime compile --check
  description: Fail when generated/ differs from what the specs compile to.
  language: python
  entry: vime compile --check
  files: ^specs/[^/]+\.ya?ml$
  require_serial: true
