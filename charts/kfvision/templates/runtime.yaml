{{- if include "kfvision.hasTrainJobs" . }}
{{- $pod := include "kfvision.workerPod" . | fromJson }}
{{- $_ := set (first $pod.spec.containers) "name" "node" }}
{{- $_ := set $pod.spec "restartPolicy" "Never" }}
{{- $_ := set $pod.spec "terminationGracePeriodSeconds" (add .Values.training.maxGraceSeconds 10) }}
{{- $gang := include "kfvision.gangScheduler" . }}
{{- if eq $gang "volcano" }}{{ $_ := set $pod.spec "schedulerName" ($pod.spec.schedulerName | default "volcano") }}{{ end }}
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: kfvision
  labels:
    {{- include "kfvision.labels" . | nindent 4 }}
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy: {numNodes: 1, torch: {}}
  {{- if eq $gang "volcano" }}
  podGroupPolicy: {volcano: {}}
  {{- else if eq $gang "coscheduling" }}
  podGroupPolicy: {coscheduling: {scheduleTimeoutSeconds: 60}}
  {{- end }}
  template:
    # No ttlSecondsAfterFinished: some releases of Trainer make a JobSet anew once its TTL has deleted it.
    spec:
      failurePolicy:
        maxRestarts: {{ int .Values.training.maxPodRestarts }}
        rules:
          - {name: deadline, action: FailJobSet, onJobFailureReasons: [DeadlineExceeded]}
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels: {trainer.kubeflow.org/trainjob-ancestor-step: trainer}
            spec:
              activeDeadlineSeconds: {{ int .Values.training.deadlineSeconds }}
              backoffLimit: 0  # so one lost pod restarts all
              template: {{- toYaml $pod | nindent 16 }}
{{- end }}
