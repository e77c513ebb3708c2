"""One file or folder for each route, found by its name. Each has a list `ROUTES`."""
