"""What the readers of label formats share, whatever their task.

A format's own reader lies with its task: start at tasks/NAME/formats.py, or at tasks/objects/formats.py for detection
and keypoints. It is given a `Source` and returns a `Found` (both in data/source/files.py), and builds on these modules:

- formats.py: the choice among a task's formats
- joining.py: several label files as one
- file_names.py: the splits and groups that paths state
- reading.py: label files as bytes, text and numbers
- split_lists.py: the lists of each split's images, and what they declare to be the data
- stems.py and pairs.py: for formats with a label file for each image, which files count and for which image
- names.py: for formats with one label file for many images, which file each name means
- nearby.py: the images nearest to a label file, where datasets lie side by side
- strays.py: the names that say predictions, backup or negatives
- folds.py: the question where the same images are split in several ways
- tables.py: CSV, TSV, JSON lines and plain lists as rows of cells
- paths.py: which image a label means, and which split a path names
- tools.py: the labelling tools. cvat.py, label_studio.py and labelme.py parse their exports into the types of
  exports.py, with shapes.py for the boxes around shapes
- validation.py: the checks of a label against its decoded image
"""
