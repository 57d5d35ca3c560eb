"""The `kfvision` command. Each module holds a group of commands, which parse, call the library, and print.

The library is imported inside each command, so that --help answers at once.
"""
