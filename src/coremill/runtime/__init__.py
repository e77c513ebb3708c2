"""The host runtime: it runs a manifest's plans, feeding each port by its role. It names no model or layout."""
