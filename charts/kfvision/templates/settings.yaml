{{- $settings := merge (dict "format" "kfvision.settings" "format_version" 1) .Values.training }}
{{- range $key, $value := dict
  "workspace" .Values.workspace
  "env" (include "kfvision.stepEnv" . | fromYamlArray)
  "maxParts" .Values.prepare.maxParts
  "filesPerPart" .Values.prepare.filesPerPart
  "predictMaxParts" .Values.predict.maxParts
  "predictFilesPerPart" .Values.predict.filesPerPart
  "predictMinFilesForGpu" .Values.predict.minFilesForGpu
  "stepStartTimeoutSeconds" .Values.steps.startTimeoutSeconds
  "stepDeadlineSeconds" .Values.steps.deadlineSeconds
  "gpuResource" .Values.gpuResource
  "rdmaResources" (.Values.worker.rdmaResources | default dict)
  "perGpu" (.Values.worker.perGpu | default dict)
  "scratchGb" .Values.worker.scratchGb
  "workerImage" .Values.worker.image
  "podTemplate" (include "kfvision.workerPod" . | fromJson)
  "endpointStartTimeoutSeconds" .Values.serving.startTimeoutSeconds
}}
  {{- $_ := set $settings $key $value }}
{{- end }}
{{- if include "kfvision.serves" . }}
  {{- $_ := set $settings "endpoint" (include "kfvision.endpoint" . | fromJson) }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: kfvision
  labels: {{- include "kfvision.labels" . | nindent 4 }}
data:
  settings.json: |
    {{- toPrettyJson $settings | nindent 4 }}
