"""Convert text models: one reader for each architecture, and the layouts."""
