{{- define "kfvision.serves" -}}
{{- if eq (toString .Values.serving.enabled) "auto" }}
  {{- if .Capabilities.APIVersions.Has "serving.kserve.io/v1beta1/InferenceService" }}true{{ end }}
{{- else if .Values.serving.enabled }}true
{{- end }}
{{- end }}

{{/* Each model's InferenceService, as JSON. `deploy` adds its name, the version to fetch, and the variable ENDPOINT. */}}
{{- define "kfvision.endpoint" -}}
{{- $endpoint := include "kfvision.endpointBase" . | fromYaml }}
{{- include "kfvision.patch" (list $endpoint.spec.predictor (deepCopy .Values.serving.predictor)) }}
{{- toJson $endpoint }}
{{- end }}

{{- define "kfvision.endpointBase" -}}
{{- $serving := .Values.serving }}
{{- if and $serving.noToken $serving.existingSecret }}
  {{- fail "serving.noToken and serving.existingSecret are both set. Keep one." }}
{{- end }}
{{- $container := include "kfvision.container" . | fromYaml }}
{{- $_ := set $container "image" ($serving.image | default $container.image) }}
{{- /* That is how the cause of a failure gets to `deploy`. */}}
{{- $_ := set $container "terminationMessagePolicy" "FallbackToLogsOnError" }}
{{- /* KServe would fill in a limit of 1 CPU and 2 GiB, whatever is requested. */}}
{{- $requests := $serving.resources.requests | default dict }}
{{- $limits := merge (deepCopy ($serving.resources.limits | default dict)) (pick $requests "cpu" "memory") }}
{{- $codePath := "" }}
{{- range .Values.env }}
  {{- if eq .name "PYTHONPATH" }}{{ $codePath = printf ":%s/" (.value | default "" | replace ":" "/:") }}{{ end }}
{{- end }}
metadata:
  labels:
    app.kubernetes.io/name: kfvision
    app.kubernetes.io/component: endpoint
    {{- if not $serving.expose }}
    networking.kserve.io/visibility: cluster-local
    {{- end }}
  annotations:
    serving.kserve.io/deploymentMode: {{ $serving.deploymentMode }}
spec:
  predictor:
    {{- include "kfvision.pod" . | nindent 4 }}
    labels: {sidecar.istio.io/inject: "false"}
    minReplicas: {{ int $serving.minReplicas }}
    maxReplicas: {{ max $serving.minReplicas $serving.maxReplicas }}
    deploymentStrategy: {type: RollingUpdate, rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}}
    terminationGracePeriodSeconds: 130  # the server lingers for 5 s, and then gives its requests 120
    serviceAccountName: kfvision-worker
    automountServiceAccountToken: false
    enableServiceLinks: false
    volumes:
      {{- include "kfvision.volumes" . | nindent 6 }}
      - {name: model, emptyDir: {}}
    initContainers:
      - name: fetch
        {{- toYaml $container | nindent 8 }}
        command: [python3, -m, kfvision.server.fetching]
        resources: {{ toJson (dict "requests" (pick $requests "cpu" "memory") "limits" (pick $limits "cpu" "memory")) }}
        env:
          {{- range include "kfvision.stepEnv" . | fromYamlArray }}
          {{- if ne .name "PYTHONPATH" }}
          - {{ toJson . }}
          {{- end }}
          {{- end }}
        volumeMounts:
          {{- include "kfvision.volumeMounts" . | nindent 10 }}
          - {name: model, mountPath: /model}
    containers:
      - name: kserve-container
        {{- toYaml $container | nindent 8 }}
        command: [kfvision, serve, /model, --host=0.0.0.0, --port=8080, --linger-seconds=5]
        {{- $args := ternary (list "--no-token") list $serving.noToken }}
        {{- with $serving.keep }}
          {{- $args = append $args (printf "--keep=%s/$(ENDPOINT)" (trimSuffix "/" .)) }}
        {{- end }}
        args: {{ concat $args $serving.args | default list | toJson }}
        ports: [{name: http, containerPort: 8080, protocol: TCP}]
        resources: {{ toJson (dict "requests" $requests "limits" $limits) }}
        {{- range $probe, $path := dict "startupProbe" "ready" "readinessProbe" "ready" "livenessProbe" "live" }}
        {{ $probe }}: {{ merge (dict "httpGet" (dict "path" (print "/v2/health/" $path) "port" 8080)) (get $serving $probe) | toJson }}
        {{- end }}
        env: {{ include "kfvision.serverEnv" . }}
        volumeMounts:
          - {name: tmp, mountPath: /tmp}
          - {name: model, mountPath: /model, readOnly: true}
          {{- range $number, $claim := .Values.claims }}
          {{- $folder := print (trimSuffix "/" $claim.mountPath) "/" }}
          {{- $isForKeeping := hasPrefix $folder (print $serving.keep "/") }}
          {{- if or $isForKeeping (contains (print ":" $folder) $codePath) }}
          - {name: claim-{{ $number }}, mountPath: {{ quote $claim.mountPath }}, readOnly: {{ not $isForKeeping }}}
          {{- end }}
          {{- end }}
{{- end }}

{{/* As JSON. The server reads its callers' files, so it gets no secret that it can do without. */}}
{{- define "kfvision.serverEnv" -}}
{{- $serving := .Values.serving }}
{{- $env := list }}
{{- range .Values.env }}
  {{- /* KServe refuses a pod with that variable. */}}
  {{- if eq .name "PYTHONPATH" }}{{ $env = append $env (set (deepCopy .) "name" "KFVISION_CODE_PATH") }}{{ end }}
{{- end }}
{{- if contains "://" $serving.keep }}
  {{- range include "kfvision.env" . | fromYamlArray }}
    {{- if regexMatch "^(AWS_|OBS_|KFVISION_(S3|CA)_|(https?|no)_proxy$)" .name }}{{ $env = append $env . }}{{ end }}
  {{- end }}
{{- end }}
{{- if not $serving.noToken }}
  {{- $token := dict "name" ($serving.existingSecret | default "kfvision-serving") "key" "KFVISION_SERVE_TOKEN" }}
  {{- $env = append $env (dict "name" "KFVISION_SERVE_TOKEN" "valueFrom" (dict "secretKeyRef" $token)) }}
{{- end }}
{{- concat $env $serving.env | default list | toJson }}
{{- end }}
