{{- with .Values.mlflow.server }}
{{- if .enabled }}
{{- $selector := dict "app.kubernetes.io/name" "kfvision" "app.kubernetes.io/component" "mlflow" }}
{{- $pod := include "kfvision.ownPod" $ | fromYaml }}
{{- $_ := set $pod.securityContext "fsGroup" 1000 }}
{{- $secret := include "kfvision.mlflowSecret" $ }}
{{- $keys := list "MLFLOW_TRACKING_USERNAME" "MLFLOW_TRACKING_PASSWORD" }}
{{- $login := dict }}
{{- if not $.Values.mlflow.existingSecret }}
{{- $kept := (lookup "v1" "Secret" $.Release.Namespace "kfvision-mlflow").data | default dict }}
{{- range $key, $new := dict "MLFLOW_TRACKING_USERNAME" "kfvision" "MLFLOW_TRACKING_PASSWORD" (randAlphaNum 32) }}
  {{- $_ := set $login $key (get $kept $key | default (b64enc $new)) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: kfvision-mlflow
  labels: {{- include "kfvision.labels" $ | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep  # as the volume is, so that clients outside the chart keep their login
data: {{ toJson $login }}
{{- end }}
{{- if not .existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: kfvision-mlflow
  labels: {{- include "kfvision.labels" $ | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep  # it holds every registered model
spec:
  accessModes: [ReadWriteOnce]
  {{- with .storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .size }}}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: kfvision-mlflow
  labels: {{- include "kfvision.labels" $ | nindent 4 }}
spec:
  clusterIP: None
  selector: {{ toJson $selector }}
  ports:
    - {name: http, port: 5000}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kfvision-mlflow
  labels: {{- include "kfvision.labels" $ | nindent 4 }}
spec:
  podSelector: {matchLabels: {{ toJson $selector }}}
  ingress:
    - from:
        - podSelector: {}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kfvision-mlflow
  labels: {{- include "kfvision.labels" $ | nindent 4 }}
spec:
  replicas: 1
  strategy: {type: Recreate}  # SQLite has one writer
  selector: {matchLabels: {{ toJson $selector }}}
  template:
    metadata:
      labels: {{ merge (dict "sidecar.istio.io/inject" "false") $selector | toJson }}
      {{- with $login }}
      annotations: {checksum/login: {{ toJson . | sha256sum | quote }}}
      {{- end }}
    spec:
      {{- toYaml $pod | nindent 6 }}
      automountServiceAccountToken: false
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: login, secret: {secretName: {{ quote $secret }}, optional: true}}
        - {name: data, persistentVolumeClaim: {claimName: {{ .existingClaim | default "kfvision-mlflow" | quote }}}}
      containers:
        - name: mlflow
          {{- include "kfvision.container" $ | nindent 10 }}
          command: [python, -m, kfvision.registry.server, serve, --host=0.0.0.0, --port=5000]
          env:
            {{- range $keys }}
            - {name: {{ . }}, valueFrom: {secretKeyRef: {name: {{ quote $secret }}, key: {{ . }}}}}
            {{- end }}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - name: MLFLOW_SERVER_ALLOWED_HOSTS
              value: "localhost:*,127.0.0.1:*,$(POD_IP):*,kfvision-mlflow:*,kfvision-mlflow.{{ $.Release.Namespace }}.svc:*"
            - {name: MLFLOW_SERVER_ENABLE_JOB_EXECUTION, value: "false"}
            - {name: MLFLOW_DISABLE_TELEMETRY, value: "true"}
          ports:
            - {name: http, containerPort: 5000}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 30
          # The server reads its login once. The mounted Secret is kept up to date, so this restarts it after a change.
          livenessProbe:
            exec:
              command:
                - sh
                - -c
                - |
                  {{- range $keys }}
                  [ ! -e /login/{{ . }} ] || [ "$(cat /login/{{ . }})" = "$(printf %s "${{ . }}")" ] ||
                    { echo "{{ . }} has changed in the Secret."; exit 1; }
                  {{- end }}
            periodSeconds: 5
            timeoutSeconds: 30
          resources: {{ toJson (.resources | default dict) }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: login, mountPath: /login, readOnly: true}
            - {name: data, mountPath: /data}
{{- end }}
{{- end }}
