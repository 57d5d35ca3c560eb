"""Works out what a training is, and starts, watches and restarts its workers."""
