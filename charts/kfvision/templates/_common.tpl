{{/* Names are fixed, because steps find their settings by name. So a namespace holds one release. */}}
{{- define "kfvision.labels" -}}
app.kubernetes.io/name: kfvision
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "kfvision.image" -}}
{{- if .Values.image.digest }}{{ .Values.image.repository }}@{{ .Values.image.digest }}
{{- else }}{{ .Values.image.repository }}:{{ .Values.image.tag | default (list .Chart.AppVersion .Values.image.variant | compact | join "-") }}
{{- end }}
{{- end }}

{{/* What all our pods have. It meets the "restricted" Pod Security level. */}}
{{- define "kfvision.pod" -}}
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
  {{- if and .Values.claims .Values.fsGroup }}
  fsGroup: {{ int .Values.fsGroup }}
  fsGroupChangePolicy: OnRootMismatch
  {{- end }}
imagePullSecrets:
  {{- range .Values.image.pullSecrets }}
  - name: {{ quote . }}
  {{- else }} []
  {{- end }}
{{- end }}

{{/* The chart's own pods run where steps do. */}}
{{- define "kfvision.ownPod" -}}
{{ include "kfvision.pod" . }}
nodeSelector: {{ toJson (.Values.steps.nodeSelector | default dict) }}
tolerations: {{ toJson (.Values.steps.tolerations | default list) }}
{{- with .Values.steps.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
enableServiceLinks: false
{{- end }}

{{- define "kfvision.ownPodLabels" -}}
{{ merge (dict "sidecar.istio.io/inject" "false") (.Values.steps.podLabels | default dict) | toJson }}
{{- end }}

{{- define "kfvision.container" -}}
image: {{ include "kfvision.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  readOnlyRootFilesystem: true
{{- end }}

{{- define "kfvision.volumes" -}}
- {name: tmp, emptyDir: {}}
{{- range $number, $claim := .Values.claims }}
- {name: claim-{{ $number }}, persistentVolumeClaim: {claimName: {{ quote $claim.name }}{{ if $claim.readOnly }}, readOnly: true{{ end }}}}
{{- end }}
{{- end }}

{{- define "kfvision.volumeMounts" -}}
- {name: tmp, mountPath: /tmp}
{{- range $number, $claim := .Values.claims }}
- {name: claim-{{ $number }}, mountPath: {{ quote $claim.mountPath }}{{ if $claim.readOnly }}, readOnly: true{{ end }}}
{{- end }}
{{- end }}

{{/* A list of variables, for steps and workers. */}}
{{- define "kfvision.env" -}}
{{- $plain := dict "KFVISION_S3_ADDRESSING" .Values.s3.addressing "AWS_ENDPOINT_URL" .Values.s3.endpoint "AWS_DEFAULT_REGION" .Values.s3.region }}
{{- with .Values.proxy }}
  {{- if or .http .https }}
    {{- $exempt := list "localhost" "127.0.0.1" ".svc" ".cluster.local" .noProxy | compact | join "," }}
    {{- $plain = merge $plain (dict "http_proxy" .http "https_proxy" .https "no_proxy" $exempt) }}
  {{- end }}
{{- end }}
{{- range $name, $value := $plain }}
{{- if $value }}
- {name: {{ $name }}, value: {{ quote $value }}}
{{- end }}
{{- end }}
{{- with $secret := .Values.s3.existingSecret }}
{{- range $key, $optional := dict "AWS_ACCESS_KEY_ID" false "AWS_SECRET_ACCESS_KEY" false "AWS_SESSION_TOKEN" true }}
- {name: {{ $key }}, valueFrom: {secretKeyRef: {name: {{ quote $secret }}, key: {{ $key }}, optional: {{ $optional }}}}}
{{- end }}
{{- end }}
{{- with .Values.privateCa }}
{{- if .configMap }}
- {name: KFVISION_CA_PEM, valueFrom: {configMapKeyRef: {name: {{ quote .configMap }}, key: {{ quote .key }}}}}
{{- end }}
{{- end }}
{{- with .Values.env }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* Workers never talk to MLflow, so they get none of its settings. */}}
{{- define "kfvision.stepEnv" -}}
{{- $shared := list }}
{{- range .Values.claims }}
  {{- $shared = append $shared .mountPath }}
{{- end }}
{{- with $shared }}
- {name: KFVISION_SHARED_FOLDERS, value: {{ join ":" . | quote }}}
{{- end }}
{{ include "kfvision.env" . }}
{{- with .Values.mlflow }}
{{- if and .trackingUri .server.enabled }}
  {{- fail "mlflow.trackingUri and mlflow.server.enabled are both set. Keep one." }}
{{- end }}
{{- if or .trackingUri .server.enabled }}
- {name: MLFLOW_TRACKING_URI, value: {{ .trackingUri | default (printf "http://kfvision-mlflow.%s.svc:5000" $.Release.Namespace) | quote }}}
{{- end }}
{{- if and .registryUri (not (or .trackingUri .server.enabled)) }}
  {{- fail "mlflow.registryUri needs a place for the runs too. Set mlflow.trackingUri or mlflow.server.enabled." }}
{{- end }}
{{- with .registryUri }}
- {name: MLFLOW_REGISTRY_URI, value: {{ quote . }}}
{{- end }}
{{- $login := list "MLFLOW_TRACKING_TOKEN" "MLFLOW_TRACKING_USERNAME" "MLFLOW_TRACKING_PASSWORD" }}
{{- if or (eq .trackingUri "databricks") (eq .registryUri "databricks-uc") }}
  {{- $login = concat $login (list "DATABRICKS_HOST" "DATABRICKS_TOKEN" "DATABRICKS_CLIENT_ID" "DATABRICKS_CLIENT_SECRET") }}
{{- end }}
{{- with $secret := include "kfvision.mlflowSecret" $ }}
{{- range $key := $login }}
- {name: {{ $key }}, valueFrom: {secretKeyRef: {name: {{ quote $secret }}, key: {{ $key }}, optional: true}}}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* What the step (root, name) asks for and where it runs, as JSON, for KFP and Argo alike. */}}
{{- define "kfvision.step" -}}
{{- $values := .root.Values }}
{{- $section := get (dict "prepare" "prepare" "evaluate" "evaluate" "predict-part" "predict") .name }}
{{- $ownValues := get $values $section | default dict }}
{{- $own := $ownValues.resources }}
{{- $step := dict "name" .name "resources" (deepCopy ($own | default $values.steps.resources | default dict)) }}
{{- $_ := set $step "key" (printf "%s.resources" (ternary "steps" $section (empty $own))) }}
{{- $_ := set $step "placedBy" (get (dict "evaluate" "place" "predict-part" "place-part") .name) }}
{{- $place := $values.steps }}
{{- $_ := set $step "image" (include "kfvision.image" .root) }}
{{- $gpus := $ownValues.gpus | default 0 }}
{{- if eq (toString $gpus) "auto" }}
  {{- /* A step's pod can have no place in a queue and no runtime class, and under KFP only one further limit. */}}
  {{- $runtimeClass := dig "spec" "runtimeClassName" "" ($values.worker.podTemplate | default dict) }}
  {{- $limits := omit ($step.resources.limits | default dict) "cpu" "memory" }}
  {{- $_ := set $step "isPlacedByRun" (not (or $values.training.queue $runtimeClass $limits)) }}
{{- else if $gpus }}
  {{- $_ := set $step "image" ($values.worker.image | default $step.image) }}
  {{- $_ := merge $step.resources (dict "limits" (dict $values.gpuResource (toString $gpus))) }}
  {{- $place = $values.worker }}
{{- end }}
{{- $_ := set $step "nodeSelector" ($place.nodeSelector | default dict) }}
{{- $_ := set $step "tolerations" ($place.tolerations | default list) }}
{{- if $step.isPlacedByRun }}
  {{- $ofTemplate := dig "spec" "tolerations" list ($values.worker.podTemplate | default dict) }}
  {{- $_ := set $step "tolerations" (concat $step.tolerations ($values.worker.tolerations | default list) $ofTemplate | uniq) }}
{{- end }}
{{- $training := ternary $values.training.deadlineSeconds 0 (eq .name "train") }}
{{- $_ := set $step "deadlineSeconds" (add $values.steps.deadlineSeconds $training | toString) }}
{{- /* The exit task has to start also when a claim is what is missing. */}}
{{- $_ := set $step "hasClaims" (ne .name "cleanup") }}
{{- toJson $step }}
{{- end }}

{{- define "kfvision.hasTrainJobs" -}}
{{- $isServed := .Capabilities.APIVersions.Has "trainer.kubeflow.org/v1alpha1/TrainingRuntime" }}
{{- if or (eq .Values.training.kind "TrainJob") (and (eq .Values.training.kind "auto") $isServed) }}true{{ end }}
{{- end }}

{{- define "kfvision.hasPyTorchJobs" -}}
{{- $isServed := .Capabilities.APIVersions.Has "kubeflow.org/v1/PyTorchJob" }}
{{- if or (not (include "kfvision.hasTrainJobs" .)) (and (eq .Values.training.kind "auto") $isServed) }}true{{ end }}
{{- end }}
