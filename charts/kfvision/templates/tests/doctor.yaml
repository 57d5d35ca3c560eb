apiVersion: v1
kind: Pod
metadata:
  name: kfvision-doctor
  labels: {{ merge (include "kfvision.labels" . | fromYaml) (include "kfvision.ownPodLabels" . | fromJson) | toJson }}
  annotations:
    helm.sh/hook: test
spec:
  {{- include "kfvision.ownPod" . | nindent 2 }}
  serviceAccountName: kfvision-steps
  restartPolicy: Never
  volumes: {{- include "kfvision.volumes" . | nindent 4 }}
  containers:
    - name: doctor
      {{- include "kfvision.container" . | nindent 6 }}
      command: [kfvision, doctor]
      {{- if ne (include "kfvision.upload" .) "none" }}
      env:
        - {name: KF_PIPELINES_ENDPOINT, value: {{ quote .Values.pipeline.host }}}
      {{- end }}
      resources: {{ toJson (.Values.steps.resources | default dict) }}
      volumeMounts: {{- include "kfvision.volumeMounts" . | nindent 8 }}
