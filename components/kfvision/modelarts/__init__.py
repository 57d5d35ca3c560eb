"""A ModelArts training job. Its nodes share no disk, so each has a workspace of its own, and the first one leads."""
