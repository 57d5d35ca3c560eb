{{- if .Values.argo.enabled }}
{{- $argo := .Files.Get "generated/argo.yaml" | fromYaml }}
{{- $labels := include "kfvision.labels" . | fromYaml }}
{{- with $argo.template }}
  {{- $_ := set .metadata "labels" $labels }}
  {{- $_ := set .spec "imagePullSecrets" (include "kfvision.pod" $ | fromYaml).imagePullSecrets }}
  {{- $_ := set .spec "volumes" (include "kfvision.volumes" $ | fromYamlArray) }}
  {{- range .spec.templates }}
    {{- if .container }}
      {{- $resources := include "kfvision.stepResources" (dict "root" $ "name" .name) | fromJson }}
      {{- if and (eq .name "evaluate") $.Values.evaluate.gpus }}
        {{- $resources = merge $resources (dict "limits" (dict $.Values.gpuResource (toString $.Values.evaluate.gpus))) }}
        {{- $_ := set . "nodeSelector" ($.Values.worker.nodeSelector | default dict) }}
        {{- $_ := set . "tolerations" ($.Values.worker.tolerations | default list) }}
      {{- end }}
      {{- $_ := mergeOverwrite .container (include "kfvision.container" $ | fromYaml) }}
      {{- $_ := set .container "resources" $resources }}
      {{- $_ := set .container "volumeMounts" (include "kfvision.volumeMounts" $ | fromYamlArray) }}
    {{- end }}
  {{- end }}
{{ toYaml . }}
{{- end }}
{{- if .Values.argo.cron }}
  {{- $_ := required "argo.cron needs argo.parameters.data, such as s3://bucket/photos." .Values.argo.parameters.data }}
  {{- $parameters := list }}
  {{- range $name, $value := .Values.argo.parameters }}
    {{- $parameters = append $parameters (dict "name" $name "value" (toString $value)) }}
  {{- end }}
  {{- $_ := set $argo.cron.metadata "labels" $labels }}
  {{- $_ := set $argo.cron.spec "schedules" (list .Values.argo.cron) }}
  {{- $_ := set $argo.cron.spec "suspend" .Values.argo.paused }}
  {{- $_ := set $argo.cron.spec.workflowSpec.arguments "parameters" $parameters }}
---
{{ toYaml $argo.cron }}
{{- end }}
{{- else if .Values.argo.cron }}
  {{- fail "argo.cron is set, but argo.enabled is not. Set both, or neither." }}
{{- end }}
