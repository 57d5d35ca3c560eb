{{- $secrets := list }}
{{- $configMaps := list "kfvision" }}
{{- range include "kfvision.stepEnv" . | fromYamlArray }}
  {{- $secrets = append $secrets (dig "valueFrom" "secretKeyRef" "name" "" .) }}
  {{- $configMaps = append $configMaps (dig "valueFrom" "configMapKeyRef" "name" "" .) }}
{{- end }}
{{- range list "kfvision-steps" "kfvision-worker" }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ . }}
  labels: {{- include "kfvision.labels" $ | nindent 4 }}
  annotations: {{ toJson $.Values.serviceAccountAnnotations }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kfvision
  labels: {{- include "kfvision.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [configmaps], verbs: [get], resourceNames: {{ $configMaps | compact | uniq | toJson }}}
  {{- with $secrets | compact | uniq }}
  - {apiGroups: [""], resources: [secrets], verbs: [get], resourceNames: {{ toJson . }}}
  {{- end }}
  - {apiGroups: [""], resources: [pods], verbs: [get, list]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
  {{- /* Kubernetes lets nobody grant a right that they lack, and a namespace's owner has none on an absent kind. */}}
  {{- if include "kfvision.hasPyTorchJobs" . }}
  - {apiGroups: [kubeflow.org], resources: [pytorchjobs], verbs: [create, get, list, delete]}
  {{- end }}
  {{- if include "kfvision.hasTrainJobs" . }}
  - {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [create, get, list, delete]}
  - {apiGroups: [trainer.kubeflow.org], resources: [trainingruntimes], verbs: [get], resourceNames: [kfvision]}
  {{- end }}
  {{- with .Values.training.queue }}
  - {apiGroups: [kueue.x-k8s.io], resources: [localqueues], verbs: [get], resourceNames: [{{ quote . }}]}
  {{- end }}
  {{- if .Values.training.networkPolicy }}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [create]}
  {{- end }}
  - {apiGroups: [argoproj.io], resources: [workflows], verbs: [get]}
  # Argo's own container reports a step's outputs with this.
  - {apiGroups: [argoproj.io], resources: [workflowtaskresults], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kfvision
  labels: {{- include "kfvision.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kfvision}
subjects:
  {{- range append (.Values.rbac.serviceAccounts | default list) "kfvision-steps" | uniq }}
  - {kind: ServiceAccount, name: {{ quote . }}, namespace: {{ quote $.Release.Namespace }}}
  {{- end }}
  {{- if .Values.watchdog.enabled }}
  - {kind: ServiceAccount, name: kfvision-watchdog, namespace: {{ quote .Release.Namespace }}}
  {{- end }}
