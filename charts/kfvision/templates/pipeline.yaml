{{- $compiled := include "kfvision.pipeline" . | fromJson }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: kfvision-pipeline
  labels: {{- include "kfvision.labels" . | nindent 4 }}
data:
  pipeline.yaml: {{ printf "%s\n---\n%s\n" (toYaml $compiled.pipelineSpec) (toYaml $compiled.platformSpec) | toJson }}
{{- if eq (include "kfvision.upload" .) "kubernetes" }}
---
apiVersion: pipelines.kubeflow.org/v2beta1
kind: Pipeline
metadata:
  name: kfvision
  labels: {{- include "kfvision.labels" . | nindent 4 }}
spec:
  displayName: kfvision
  description: {{ quote $compiled.pipelineSpec.pipelineInfo.description }}
---
apiVersion: pipelines.kubeflow.org/v2beta1
kind: PipelineVersion
metadata:
  name: {{ include "kfvision.pipelineVersion" . }}
  labels: {{- include "kfvision.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep  # runs and schedules refer to it
spec:
  displayName: {{ include "kfvision.pipelineVersion" . }}
  pipelineName: kfvision
  pipelineSpec: {{ toJson $compiled.pipelineSpec }}
  platformSpec: {{ toJson $compiled.platformSpec }}
{{- end }}
