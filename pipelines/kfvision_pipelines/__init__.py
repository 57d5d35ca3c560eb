"""The KFP side of kfvision: components, the pipeline, its local runner and the command line."""
