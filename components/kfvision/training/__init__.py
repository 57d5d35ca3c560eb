"""The one training loop and its parts. `loop.py` is the place to start. `launch` runs it in worker processes."""
