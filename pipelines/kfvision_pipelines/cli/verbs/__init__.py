"""The commands' options and help. What a command does is imported only when it runs, so that --help is quick."""
