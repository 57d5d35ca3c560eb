{{- if .Values.gc.cron }}
{{- $_ := required "gc.cron needs the chart's workspace. Set it, such as s3://bucket/kfvision." .Values.workspace }}
apiVersion: batch/v1
kind: CronJob
metadata:
  name: kfvision-gc
  labels: {{- include "kfvision.labels" . | nindent 4 }}
spec:
  schedule: {{ quote .Values.gc.cron }}
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 0  # the next time will do
      activeDeadlineSeconds: {{ int .Values.steps.deadlineSeconds }}
      template:
        metadata:
          labels: {{ include "kfvision.ownPodLabels" . }}
        spec:
          {{- include "kfvision.ownPod" . | nindent 10 }}
          serviceAccountName: kfvision-steps
          restartPolicy: Never
          volumes: {{- include "kfvision.volumes" . | nindent 12 }}
          containers:
            - name: gc
              {{- include "kfvision.container" . | nindent 14 }}
              command: [python3, -m, kfvision_pipelines.chart_jobs, gc, {{ quote .Values.gc.keepDays }}]
              resources: {{ toJson (.Values.steps.resources | default dict) }}
              volumeMounts: {{- include "kfvision.volumeMounts" . | nindent 16 }}
{{- end }}
