{{/* The compiled pipeline with this site's image, resources and volumes, as JSON: pipelineSpec and platformSpec. */}}
{{- define "kfvision.pipeline" -}}
{{- $compiled := .Files.Get "generated/pipeline.yaml" | fromYaml }}
{{- range $label, $executor := $compiled.pipelineSpec.deploymentSpec.executors }}
  {{- $name := trimPrefix "exec-" $label }}
  {{- $given := include "kfvision.stepResources" (dict "root" $ "name" $name) | fromJson }}
  {{- $resources := dict }}
  {{- range $bound, $suffix := dict "requests" "Request" "limits" "Limit" }}
    {{- range $what, $amount := pick (get $given $bound | default dict) "cpu" "memory" }}
      {{- $_ := set $resources (printf "resource%s%s" (title $what) $suffix) (toString $amount) }}
    {{- end }}
  {{- end }}
  {{- $pod := get $compiled.platformSpec.platforms.kubernetes.deploymentSpec.executors $label }}
  {{- if and (eq $name "evaluate") $.Values.evaluate.gpus }}
    {{- $_ := set $resources "accelerator" (dict "resourceType" $.Values.gpuResource "resourceCount" (toString $.Values.evaluate.gpus)) }}
    {{- with $.Values.worker.nodeSelector }}{{ $_ := set $pod "nodeSelector" (dict "labels" .) }}{{ end }}
    {{- with $.Values.worker.tolerations }}{{ $_ := set $pod "tolerations" . }}{{ end }}
  {{- end }}
  {{- $_ := set $executor.container "resources" $resources }}
  {{- $_ := set $executor.container "image" (include "kfvision.image" $) }}
  {{- $_ := set $pod "imagePullPolicy" $.Values.image.pullPolicy }}
  {{- range $.Values.image.pullSecrets }}
    {{- $secret := dict "secretName" . "secretNameParameter" (dict "runtimeValue" (dict "constant" .)) }}
    {{- $_ := set $pod "imagePullSecret" (append ($pod.imagePullSecret | default list) $secret) }}
  {{- end }}
  {{- range $.Values.claims }}
    {{- $mount := dict "constant" .name "mountPath" .mountPath "pvcNameParameter" (dict "runtimeValue" (dict "constant" .name)) }}
    {{- $_ := set $pod "pvcMount" (append ($pod.pvcMount | default list) $mount) }}
  {{- end }}
{{- end }}
{{- range $compiled.pipelineSpec.components }}
  {{- range dig "dag" "tasks" dict . }}
    {{- if and .retryPolicy $.Values.steps.retryAllFailures }}
      {{- $_ := set .retryPolicy "policy" "POLICY_ALWAYS" }}
    {{- end }}
  {{- end }}
{{- end }}
{{- toJson $compiled }}
{{- end }}

{{/* KFP never changes a version, so its name follows from its content. */}}
{{- define "kfvision.pipelineVersion" -}}
kfvision-{{ .Chart.AppVersion | replace "." "-" }}-{{ include "kfvision.pipeline" . | sha256sum | trunc 8 }}
{{- end }}

{{- define "kfvision.upload" -}}
{{- if ne .Values.pipeline.upload "auto" }}{{ .Values.pipeline.upload }}
{{- else if .Capabilities.APIVersions.Has "kubeflow.org/v1beta1/ScheduledWorkflow" }}api
{{- else }}none
{{- end }}
{{- end }}
