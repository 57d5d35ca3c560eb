"""The labelling tools whose own exports are read."""

from kfvision.data.labels.cvat import CVAT
from kfvision.data.labels.label_studio import LABEL_STUDIO
from kfvision.data.labels.labelme import LABELME

TOOLS = (CVAT, LABEL_STUDIO, LABELME)
