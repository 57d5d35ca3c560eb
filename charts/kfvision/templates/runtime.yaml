{{- $hasTrainer := .Capabilities.APIVersions.Has "trainer.kubeflow.org/v1alpha1/TrainingRuntime" }}
{{- if or (eq .Values.training.kind "TrainJob") (and (eq .Values.training.kind "auto") $hasTrainer) }}
{{- $pod := include "kfvision.workerPod" . | fromJson }}
{{- $_ := set (first $pod.spec.containers) "name" "node" }}
{{- $_ := set $pod.spec "restartPolicy" "Never" }}
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: kfvision
  labels:
    {{- include "kfvision.labels" . | nindent 4 }}
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy: {numNodes: 1, torch: {}}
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
