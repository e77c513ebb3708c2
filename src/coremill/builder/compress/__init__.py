"""Weight compression: palettization and int8."""
