"""The host: it feeds ports by their roles and runs a manifest's plans. No model or layout is named here."""
