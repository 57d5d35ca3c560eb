"""What a model can tell about data: which labels look wrong, what to label next, and whether it has drifted."""
