{{- if .Values.argo.enabled }}
{{- $argo := .Files.Get "generated/argo.yaml" | fromYaml }}
{{- $labels := include "kfvision.labels" . | fromYaml }}
{{- range $template := list $argo.template (.Files.Get "generated/predict-argo.yaml" | fromYaml) }}
  {{- $_ := set .metadata "labels" $labels }}
  {{- $pod := include "kfvision.pod" $ | fromYaml }}
  {{- $_ := set .spec "imagePullSecrets" $pod.imagePullSecrets }}
  {{- $_ := merge .spec.securityContext $pod.securityContext }}
  {{- $_ := set .spec "volumes" (include "kfvision.volumes" $ | fromYamlArray) }}
  {{- $_ := set .spec.ttlStrategy "secondsAfterCompletion" (int $.Values.argo.ttlSeconds) }}
  {{- $_ := set .spec.podMetadata "labels" (include "kfvision.ownPodLabels" $ | fromJson) }}
  {{- with $.Values.steps.podAnnotations }}{{ $_ := set $template.spec.podMetadata "annotations" . }}{{ end }}
  {{- with $.Values.steps.priorityClassName }}{{ $_ := set $template.spec "podPriorityClassName" . }}{{ end }}
  {{- range .spec.templates }}
    {{- if .container }}
      {{- $step := include "kfvision.step" (dict "root" $ "name" .name) | fromJson }}
      {{- $_ := set . "activeDeadlineSeconds" (int $step.deadlineSeconds) }}
      {{- $_ := set . "nodeSelector" $step.nodeSelector }}
      {{- $_ := set . "tolerations" $step.tolerations }}
      {{- $_ := mergeOverwrite .container (include "kfvision.container" $ | fromYaml) }}
      {{- $_ := set .container "resources" $step.resources }}
      {{- $_ := set .container "image" $step.image }}
      {{- if $step.isPlacedByRun }}
        {{- $_ := set . "nodeSelector" dict }}
        {{- $_ := set . "podSpecPatch" "{{inputs.parameters.pod_patch}}" }}
        {{- $_ := set .inputs "parameters" (append .inputs.parameters (dict "name" "pod_patch")) }}
        {{- $argument := dict "name" "pod_patch" "value" (printf "{{tasks.%s.outputs.parameters.pod_patch}}" $step.placedBy) }}
        {{- range $template.spec.templates }}
          {{- range dig "dag" "tasks" list . }}
            {{- if eq .name $step.name }}{{ $_ := set .arguments "parameters" (append .arguments.parameters $argument) }}{{ end }}
          {{- end }}
        {{- end }}
      {{- end }}
      {{- if $step.hasClaims }}
        {{- $_ := set .container "volumeMounts" (include "kfvision.volumeMounts" $ | fromYamlArray) }}
      {{- end }}
    {{- end }}
  {{- end }}
---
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
