"""One package for each pipeline. docs/architecture.md says what a package holds."""
