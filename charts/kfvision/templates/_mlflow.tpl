{{/* The name of the Secret with MLflow's login. It is empty if there is none. */}}
{{- define "kfvision.mlflowSecret" -}}
{{ .Values.mlflow.existingSecret | default (ternary "kfvision-mlflow" "" .Values.mlflow.server.enabled) }}
{{- end }}
