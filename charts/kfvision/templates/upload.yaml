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
  - {apiGroups: [pipelines.kubeflow.org], resources: [pipelines, pipelines/versions], verbs: [create, get, list]}
  - {apiGroups: [pipelines.kubeflow.org], resources: [experiments], verbs: [create, get, list]}
  - {apiGroups: [pipelines.kubeflow.org], resources: [jobs], verbs: [create, list, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kfvision-upload
  labels: {{- include "kfvision.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kfvision-upload}
subjects:
  - {kind: ServiceAccount, name: kfvision-upload, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: kfvision-upload
  labels: {{- include "kfvision.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: post-install,post-upgrade,post-rollback
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 3
  template:
    metadata:
      labels: {sidecar.istio.io/inject: "false"}
    spec:
      {{- include "kfvision.pod" . | nindent 6 }}
      serviceAccountName: kfvision-upload
      restartPolicy: Never
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: pipeline, configMap: {name: kfvision-pipeline}}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token, audience: pipelines.kubeflow.org}
      containers:
        - name: upload
          {{- include "kfvision.container" . | nindent 10 }}
          command: [python3, -m, kfvision_pipelines.upload, /pipeline/pipeline.yaml, {{ include "kfvision.pipelineVersion" . }}, {{ $schedule | toJson | replace "$" "$$" | toJson }}]
          env:
            - {name: KF_PIPELINES_ENDPOINT, value: {{ quote .Values.pipeline.host }}}
          resources: {{ toJson (.Values.steps.resources | default dict) }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: pipeline, mountPath: /pipeline}
            - {name: token, mountPath: /var/run/secrets/kubeflow/pipelines}
{{- end }}
