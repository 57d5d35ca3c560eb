apiVersion: v1
kind: Pod
metadata:
  name: kfvision-doctor
  labels:
    {{- include "kfvision.labels" . | nindent 4 }}
    sidecar.istio.io/inject: "false"
  annotations:
    helm.sh/hook: test
spec:
  {{- include "kfvision.pod" . | nindent 2 }}
  serviceAccountName: kfvision-steps
  restartPolicy: Never
  volumes: {{- include "kfvision.volumes" . | nindent 4 }}
  containers:
    - name: doctor
      {{- include "kfvision.container" . | nindent 6 }}
      command: [kfvision, doctor]
      resources: {{ toJson (.Values.steps.resources | default dict) }}
      volumeMounts: {{- include "kfvision.volumeMounts" . | nindent 8 }}
