{{- if .Values.pipeline.cron }}
  {{- $_ := required "pipeline.cron needs pipeline.parameters.data, such as s3://bucket/photos." .Values.pipeline.parameters.data }}
  {{- if ne (include "kfvision.upload" .) "api" }}
    {{- fail "pipeline.cron needs pipeline.upload=api. Set that, or use `kfvision schedule`." }}
  {{- end }}
{{- end }}
{{- if eq (include "kfvision.upload" .) "api" }}
{{- $schedule := pick .Values.pipeline "cron" "parameters" "paused" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: kfvision-upload
  labels: {{- include "kfvision.labels" . | nindent 4 }}
---
# A KFP with several users asks Kubernetes whether its caller has these rights.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kfvision-upload
  labels: {{- include "kfvision.labels" . | nindent 4 }}
rules:
  - {apiGroups: [pipelines.kubeflow.org], resources: [pipelines], verbs: [create, get, list]}
  - {apiGroups: [pipelines.kubeflow.org], resources: [experiments], verbs: [create, get, list]}
  - {apiGroups: [pipelines.kubeflow.org], resources: [jobs], verbs: [create, list, disable, delete]}
  - {apiGroups: [pipelines.kubeflow.org], resources: [runs], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kfvision-upload
  labels: {{- include "kfvision.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kfvision-upload}
subjects:
  - {kind: ServiceAccount, name: kfvision-upload, namespace: {{ quote .Release.Namespace }}}
{{- $upload := list }}
{{- range include "kfvision.pipelineFiles" . | splitList " " }}
  {{- $upload = concat $upload (list (print "/pipeline/" .) (include "kfvision.pipelineVersion" (dict "root" $ "file" .))) }}
{{- end }}
{{- $upload = append $upload ($schedule | toJson | replace "$" "$$") }}
{{- $hooks := dict "upload" (dict "when" "post-install,post-upgrade,post-rollback" "words" $upload) }}
{{- if .Values.pipeline.cron }}
  {{- $_ := set $hooks "uninstall" (dict "when" "pre-delete" "words" (list)) }}
{{- end }}
{{- range $name, $hook := $hooks }}
{{- /* KFP cannot give a step an fsGroup. A new volume gets its group when the upload's pod mounts it. */}}
{{- $mounting := dict "Values" (dict "claims" (ternary $.Values.claims list (eq $name "upload"))) }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: kfvision-{{ $name }}
  labels: {{- include "kfvision.labels" $ | nindent 4 }}
  annotations:
    helm.sh/hook: {{ $hook.when }}
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-succeeded,hook-failed
spec:
  backoffLimit: 3
  podFailurePolicy:
    rules:
      - {action: FailJob, onExitCodes: {operator: In, values: [2]}}  # another try would be refused too
  template:
    metadata:
      labels: {{ include "kfvision.ownPodLabels" $ }}
    spec:
      {{- include "kfvision.ownPod" $ | nindent 6 }}
      serviceAccountName: kfvision-upload
      restartPolicy: Never
      volumes:
        {{- include "kfvision.volumes" $mounting | nindent 8 }}
        - {name: pipeline, configMap: {name: kfvision-pipeline}}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token, audience: pipelines.kubeflow.org}
      containers:
        - name: {{ $name }}
          {{- include "kfvision.container" $ | nindent 10 }}
          command: {{ concat (list "python3" "-m" "kfvision_pipelines.chart_jobs" $name) $hook.words | toJson }}
          env:
            - {name: KF_PIPELINES_ENDPOINT, value: {{ quote $.Values.pipeline.host }}}
          resources: {{ toJson ($.Values.steps.resources | default dict) }}
          volumeMounts:
            {{- include "kfvision.volumeMounts" $mounting | nindent 12 }}
            - {name: pipeline, mountPath: /pipeline}
            - {name: token, mountPath: /var/run/secrets/kubeflow/pipelines}
{{- end }}
{{- end }}
