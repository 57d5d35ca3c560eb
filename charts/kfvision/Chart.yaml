apiVersion: v2
name: kfvision
description: Lets Kubeflow Pipelines or Argo run kfvision in one namespace
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.27.0-0"
