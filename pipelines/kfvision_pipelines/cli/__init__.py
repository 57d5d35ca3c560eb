"""The `kfvision` command."""

DEFAULT_WORKSPACE = "./kfvision-workspace"
