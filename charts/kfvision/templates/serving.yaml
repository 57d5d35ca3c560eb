{{- if include "kfvision.serves" . }}
{{- if not (or .Values.serving.existingSecret .Values.serving.noToken) }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace "kfvision-serving").data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: kfvision-serving
  labels: {{- include "kfvision.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep  # so that callers keep their token
data:
  KFVISION_SERVE_TOKEN: {{ get $kept "KFVISION_SERVE_TOKEN" | default (randAlphaNum 48 | b64enc) | quote }}
{{- end }}
---
# To watch the pods, the deploy step also uses the Role `kfvision`.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kfvision-deploy
  labels: {{- include "kfvision.labels" . | nindent 4 }}
rules:
  - {apiGroups: [serving.kserve.io], resources: [inferenceservices], verbs: [create, get, update]}
  # Its uid tells this namespace from one of the same name in another cluster.
  - {apiGroups: [""], resources: [configmaps], verbs: [get], resourceNames: [kube-root-ca.crt]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kfvision-deploy
  labels: {{- include "kfvision.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kfvision-deploy}
subjects:
  {{- range append (.Values.rbac.serviceAccounts | default list) "kfvision-steps" | uniq }}
  - {kind: ServiceAccount, name: {{ quote . }}, namespace: {{ quote $.Release.Namespace }}}
  {{- end }}
{{- end }}
