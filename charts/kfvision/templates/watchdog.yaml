{{- if .Values.watchdog.enabled }}
{{- $selector := dict "app.kubernetes.io/name" "kfvision" "app.kubernetes.io/component" "watchdog" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: kfvision-watchdog
  labels: {{- include "kfvision.labels" . | nindent 4 }}
---
# It has the steps' Role too.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kfvision-watchdog
  labels: {{- include "kfvision.labels" . | nindent 4 }}
rules:
  - {apiGroups: [argoproj.io], resources: [workflows], verbs: [list, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kfvision-watchdog
  labels: {{- include "kfvision.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kfvision-watchdog}
subjects:
  - {kind: ServiceAccount, name: kfvision-watchdog, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kfvision-watchdog
  labels: {{- include "kfvision.labels" . | nindent 4 }}
spec:
  replicas: 1
  # The old pod stays until the new one runs, and so reports the runs of an image that cannot be pulled.
  strategy: {type: RollingUpdate, rollingUpdate: {maxUnavailable: 0}}
  selector: {matchLabels: {{ toJson $selector }}}
  template:
    metadata:
      labels: {{ merge (deepCopy $selector) (include "kfvision.ownPodLabels" . | fromJson) | toJson }}
    spec:
      {{- include "kfvision.ownPod" . | nindent 6 }}
      serviceAccountName: kfvision-watchdog
      volumes:
        - {name: tmp, emptyDir: {}}
      containers:
        - name: watchdog
          {{- include "kfvision.container" . | nindent 10 }}
          command: [python3, -m, kfvision.launch.kubernetes.watchdog]
          resources: {{ toJson (.Values.watchdog.resources | default dict) }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
{{- end }}
