{{- $files := include "kfvision.pipelineFiles" . | splitList " " }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: kfvision-pipeline
  labels: {{- include "kfvision.labels" . | nindent 4 }}
data:
  {{- range $files }}
  {{- $compiled := include "kfvision.pipeline" (dict "root" $ "file" .) | fromJson }}
  {{ . }}: {{ printf "%s\n---\n%s\n" (toYaml $compiled.pipelineSpec) (toYaml $compiled.platformSpec) | toJson }}
  {{- end }}
{{- if eq (include "kfvision.upload" .) "kubernetes" }}
{{- range $files }}
{{- $compiled := include "kfvision.pipeline" (dict "root" $ "file" .) | fromJson }}
{{- $version := include "kfvision.pipelineVersion" (dict "root" $ "file" .) }}
{{- $about := $compiled.pipelineSpec.pipelineInfo }}
---
apiVersion: pipelines.kubeflow.org/v2beta1
kind: Pipeline
metadata:
  name: {{ $about.name }}
  labels: {{- include "kfvision.labels" $ | nindent 4 }}
spec:
  displayName: {{ $about.name }}
  description: {{ quote $about.description }}
---
apiVersion: pipelines.kubeflow.org/v2beta1
kind: PipelineVersion
metadata:
  name: {{ $version }}
  labels: {{- include "kfvision.labels" $ | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep  # runs and schedules refer to it
spec:
  displayName: {{ $version }}
  pipelineName: {{ $about.name }}
  pipelineSpec: {{ toJson $compiled.pipelineSpec }}
  platformSpec: {{ toJson $compiled.platformSpec }}
{{- end }}
{{- end }}
