{{- if include "kfvision.hasTrainJobs" . }}
{{- $pod := include "kfvision.workerPod" . | fromJson }}
{{- $_ := set (first $pod.spec.containers) "name" "node" }}
{{- $_ := set $pod.spec "restartPolicy" "Never" }}
{{- $_ := set $pod.spec "terminationGracePeriodSeconds" (add .Values.training.maxGraceSeconds 10) }}
{{- $gang := include "kfvision.gangScheduler" . }}
{{- if eq $gang "volcano" }}{{ $_ := set $pod.spec "schedulerName" ($pod.spec.schedulerName | default "volcano") }}{{ end }}
{{- $installed := dict }}
{{- if .Capabilities.APIVersions.Has "trainer.kubeflow.org/v1alpha1/TrainingRuntime" }}
  {{- $installed = lookup "trainer.kubeflow.org/v1alpha1" "TrainingRuntime" .Release.Namespace "kfvision" }}
{{- end }}
{{- if and $installed (ne (int (dig "spec" "template" "spec" "failurePolicy" "maxRestarts" 0 $installed)) (int .Values.training.maxPodRestarts)) }}
  {{- fail (printf "Trainer lets nobody change a runtime's failurePolicy. To change training.maxPodRestarts, first run, between runs: kubectl delete trainingruntime kfvision -n %s" .Release.Namespace) }}
{{- end }}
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
      failurePolicy: {maxRestarts: {{ int .Values.training.maxPodRestarts }}}
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels: {trainer.kubeflow.org/trainjob-ancestor-step: trainer}
            spec:
              backoffLimit: 0  # so one lost pod restarts all
              template: {{- toYaml $pod | nindent 16 }}
{{- end }}
