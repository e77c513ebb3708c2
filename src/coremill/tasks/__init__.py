"""What people do with a bundle: prompts, features and sampling, one folder for each task."""
