"""From a checkpoint to programs. Nothing here runs a program or touches a package."""
