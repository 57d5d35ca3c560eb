"""What the readers of label formats share, whatever their task.

A format's own reader lies with its task: start at tasks/NAME/formats.py, or at tasks/objects/formats.py for detection
and keypoints. It is given a `Source` and returns a `Found` (both in data/source/files.py), and builds on these modules:

- reading.py: label files as bytes, text and numbers, and the text files that list a split
- tables.py: CSV, TSV, JSON lines and plain lists as rows of cells
- paths.py: which image a label means, and which split a path names
- validation.py: the checks of a label against its decoded image
"""
