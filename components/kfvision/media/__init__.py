"""One way to read an image or a video, for preparation, evaluation and serving alike."""
