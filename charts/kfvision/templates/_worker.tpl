{{/* The workers' pod template, as JSON, for both kinds of job. Its first container is ours. */}}
{{- define "kfvision.workerPod" -}}
{{- $pod := include "kfvision.workerPodBase" . | fromYaml }}
{{- $patch := deepCopy .Values.worker.podTemplate }}
{{- $others := list }}
{{- range dig "spec" "containers" list $patch }}
  {{- if eq .name "worker" }}
    {{- include "kfvision.patch" (list (first $pod.spec.containers) .) }}
  {{- else }}
    {{- $others = append $others . }}
  {{- end }}
{{- end }}
{{- $_ := set (get $patch "spec" | default dict) "containers" $others }}
{{- include "kfvision.patch" (list $pod $patch) }}
{{- toJson $pod }}
{{- end }}

{{/* Changes the first map by the second. Helm's own merge would replace lists, and pass over `false`. */}}
{{- define "kfvision.patch" -}}
{{- $target := first . }}
{{- range $key, $value := last . }}
  {{- $old := get $target $key }}
  {{- if and (kindIs "map" $old) (kindIs "map" $value) }}
    {{- include "kfvision.patch" (list $old $value) }}
  {{- else if and (kindIs "slice" $old) (kindIs "slice" $value) }}
    {{- $_ := set $target $key (concat $old $value) }}
  {{- else }}
    {{- $_ := set $target $key $value }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "kfvision.workerPodBase" -}}
metadata:
  labels:
    app.kubernetes.io/name: kfvision
    app.kubernetes.io/component: worker
    sidecar.istio.io/inject: "false"
  annotations:
    sidecar.istio.io/inject: "false"
spec:
  {{- include "kfvision.pod" . | nindent 2 }}
  serviceAccountName: {{ .Values.worker.serviceAccountName | default "kfvision-worker" | quote }}
  automountServiceAccountToken: false
  enableServiceLinks: false
  nodeSelector: {{ toJson (.Values.worker.nodeSelector | default dict) }}
  tolerations: {{ toJson (.Values.worker.tolerations | default list) }}
  {{- with .Values.worker.priorityClassName }}
  priorityClassName: {{ quote . }}
  {{- end }}
  volumes:
    {{- include "kfvision.volumes" . | nindent 4 }}
    - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ quote .Values.worker.shmSize }}}}
  containers:
    - name: worker
      {{- include "kfvision.container" . | nindent 6 }}
      resources: {{ toJson (.Values.worker.resources | default dict) }}
      volumeMounts:
        {{- include "kfvision.volumeMounts" . | nindent 8 }}
        - {name: shm, mountPath: /dev/shm}
      env:
        - {name: KFVISION_CACHE_GB, value: {{ quote .Values.worker.cacheGb }}}
        {{- include "kfvision.env" . | nindent 8 }}
        {{- with .Values.worker.env }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
