"""What `kfvision suggest` writes for a round of labelling, and what is looked for when the round comes back."""

# By tool: the file with its settings, whose name marks a folder as a round.
SETTINGS = {"label-studio": "kfvision-label-studio.xml", "cvat": "kfvision-cvat.json"}

# CVAT makes plain annotations of all that it imports, and lists an image even if nobody saw it. So tags tell.
UNCHECKED, NOTHING = "kfvision: unchecked", "kfvision: nothing"

SKELETON = "kfvision_skeleton"  # in a Label Studio task's meta, since an export lacks the project's settings
