{{/* The file of each pipeline, in generated/ and in the ConfigMap. */}}
{{- define "kfvision.pipelineFiles" -}}
pipeline.yaml predict.yaml
{{- end }}

{{/* The pipeline (root, file) with this site's image, resources and volumes, as JSON: pipelineSpec and platformSpec. */}}
{{- define "kfvision.pipeline" -}}
{{- $root := .root }}
{{- $compiled := $root.Files.Get (print "generated/" .file) | fromYaml }}
{{- $isForKfp := or (not $root.Values.argo.enabled) (ne (include "kfvision.upload" $root) "none") }}
{{- if $isForKfp }}{{ include "kfvision.checkClaimsForKfp" $root }}{{ end }}
{{- $isNonRoot := include "kfvision.runAsNonRoot" $root }}
{{- range $label, $executor := $compiled.pipelineSpec.deploymentSpec.executors }}
  {{- $step := include "kfvision.step" (dict "root" $root "name" (trimPrefix "exec-" $label)) | fromJson }}
  {{- $pod := get $compiled.platformSpec.platforms.kubernetes.deploymentSpec.executors $label }}
  {{- $_ := set $executor.container "resources" (include "kfvision.kfpResources" (list $step $isForKfp) | fromJson) }}
  {{- $_ := set $pod "activeDeadlineSeconds" $step.deadlineSeconds }}
  {{- with $step.nodeSelector }}{{ $_ := set $pod "nodeSelector" (dict "labels" .) }}{{ end }}
  {{- with $step.tolerations }}{{ $_ := set $pod "tolerations" . }}{{ end }}
  {{- with $root.Values.steps.podLabels }}{{ $_ := merge $pod (dict "podMetadata" (dict "labels" (deepCopy .))) }}{{ end }}
  {{- with $root.Values.steps.podAnnotations }}{{ $_ := merge $pod (dict "podMetadata" (dict "annotations" (deepCopy .))) }}{{ end }}
  {{- if $isNonRoot }}{{ $_ := set $pod "securityContext" (dict "runAsNonRoot" true) }}{{ end }}
  {{- $_ := set $executor.container "image" $step.image }}
  {{- if $step.isPlacedByRun }}{{ include "kfvision.placeForKfp" (list $root $compiled $executor.container $pod $step) }}{{ end }}
  {{- $_ := set $pod "imagePullPolicy" $root.Values.image.pullPolicy }}
  {{- range $root.Values.image.pullSecrets }}
    {{- $secret := dict "secretName" . "secretNameParameter" (dict "runtimeValue" (dict "constant" .)) }}
    {{- $_ := set $pod "imagePullSecret" (append ($pod.imagePullSecret | default list) $secret) }}
  {{- end }}
  {{- range ternary ($root.Values.claims | default list) list $step.hasClaims }}
    {{- $mount := dict "constant" .name "mountPath" .mountPath "pvcNameParameter" (dict "runtimeValue" (dict "constant" .name)) }}
    {{- $_ := set $pod "pvcMount" (append ($pod.pvcMount | default list) $mount) }}
  {{- end }}
{{- end }}
{{- range $compiled.pipelineSpec.components }}
  {{- range dig "dag" "tasks" dict . }}
    {{- if and .retryPolicy $root.Values.steps.retryAllFailures }}
      {{- $_ := set .retryPolicy "policy" "POLICY_ALWAYS" }}
    {{- end }}
  {{- end }}
{{- end }}
{{- toJson $compiled }}
{{- end }}

{{/* Binds a step's GPU, image and nodes to the outputs of the step that places it, as KFP's SDK would. */}}
{{- define "kfvision.placeForKfp" -}}
{{- $root := index . 0 }}
{{- $container := index . 2 }}
{{- $step := index . 4 }}
{{- $task := dict }}
{{- range (index . 1).pipelineSpec.components }}{{ $task = dig "dag" "tasks" $step.name $task . }}{{ end }}
{{- $bound := dict }}
{{- range $output, $input := dict "gpus" "accelerator_count" "image" "base_image" }}
  {{- $channel := printf "pipelinechannel--%s-%s" $step.placedBy $output }}
  {{- $_ := set $bound $output (printf "{{$.inputs.parameters['%s']}}" $channel) }}
  {{- $_ := set $task.inputs.parameters $channel (dict "taskOutputParameter" (dict "producerTask" $step.placedBy "outputParameterKey" $output)) }}
  {{- $_ := set $task.inputs.parameters $input (dict "runtimeValue" (dict "constant" (get $bound $output))) }}
{{- end }}
{{- $_ := set $container "image" $bound.image }}
{{- $_ := set $container.resources "accelerator" (dict "resourceType" $root.Values.gpuResource "resourceCount" $bound.gpus) }}
{{- $nodes := dict "taskOutputParameter" (dict "producerTask" $step.placedBy "outputParameterKey" "node_selector") }}
{{- $_ := set (index . 3) "nodeSelector" (dict "nodeSelectorJson" $nodes) }}
{{- end }}

{{/* KFP has fields for CPU and memory, and one for a further limit, which it calls the accelerator. */}}
{{- define "kfvision.kfpResources" -}}
{{- $step := first . }}
{{- $resources := dict }}
{{- range $bound, $suffix := dict "requests" "Request" "limits" "Limit" }}
  {{- range $what, $amount := pick (get $step.resources $bound | default dict) "cpu" "memory" }}
    {{- $_ := set $resources (printf "resource%s%s" (title $what) $suffix) (toString $amount) }}
  {{- end }}
{{- end }}
{{- $limits := omit ($step.resources.limits | default dict) "cpu" "memory" }}
{{- range $what, $amount := $limits }}
  {{- $_ := set $resources "accelerator" (dict "resourceType" $what "resourceCount" (toString $amount)) }}
{{- end }}
{{- if last . }}
  {{- if gt (len $limits) 1 }}
    {{- fail (printf "%s: beside cpu and memory, KFP can give a step one limit, and it would have %s. Keep one." $step.key (keys $limits | sortAlpha | join " and ")) }}
  {{- end }}
  {{- range $what, $amount := omit ($step.resources.requests | default dict) "cpu" "memory" }}
    {{- if ne (toString $amount) (toString (get $limits $what)) }}
      {{- fail (printf "%s.requests has %s, which KFP can pass on only as a limit. Move it to limits: it is then requested too." $step.key $what) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- toJson $resources }}
{{- end }}

{{/* KFP names a step's volume after its claim. */}}
{{- define "kfvision.checkClaimsForKfp" -}}
{{- $seen := list }}
{{- range .Values.claims }}
  {{- if or (contains "." .name) (gt (len .name) 63) }}
    {{- fail (printf "claims: KFP cannot mount '%s', whose name has a dot or over 63 characters. Use a claim with another name." .name) }}
  {{- end }}
  {{- if has .name $seen }}
    {{- fail (printf "claims: KFP cannot mount '%s' twice. Keep one mountPath." .name) }}
  {{- end }}
  {{- $seen = append $seen .name }}
{{- end }}
{{- end }}

{{- define "kfvision.runAsNonRoot" -}}
{{- if eq (toString .Values.steps.runAsNonRoot) "auto" }}
  {{- $labels := dig "metadata" "labels" dict (lookup "v1" "Namespace" "" .Release.Namespace) }}
  {{- if eq (get $labels "pod-security.kubernetes.io/enforce") "restricted" }}true{{ end }}
{{- else if .Values.steps.runAsNonRoot }}true
{{- end }}
{{- end }}

{{/* Of the pipeline (root, file). KFP never changes a version, so its name follows from its content. */}}
{{- define "kfvision.pipelineVersion" -}}
{{- $text := include "kfvision.pipeline" . }}
{{- (fromJson $text).pipelineSpec.pipelineInfo.name }}-{{ .root.Chart.AppVersion | replace "." "-" }}-{{ sha256sum $text | trunc 8 }}
{{- end }}

{{- define "kfvision.upload" -}}
{{- if ne .Values.pipeline.upload "auto" }}{{ .Values.pipeline.upload }}
{{- else if .Capabilities.APIVersions.Has "kubeflow.org/v1beta1/ScheduledWorkflow" }}api
{{- else }}none
{{- end }}
{{- end }}
