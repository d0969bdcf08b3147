{{/* Short enough for every suffix that the chart adds. */}}
{{- define "reflexd.name" -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- if not (and (contains "reflexd" $name) (regexMatch "^[a-z]" $name)) -}}
{{- $name = printf "reflexd-%s" $name -}}
{{- end -}}
{{- $name | trunc 52 | trimSuffix "-" -}}
{{- end -}}

{{/* Each of these two takes (list $ COMPONENT). */}}
{{- define "reflexd.selector" -}}
app.kubernetes.io/name: reflexd
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "reflexd.labels" -}}
{{ include "reflexd.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end -}}

{{/* Conditions, which are "true" or empty. */}}
{{- define "reflexd.several" -}}
{{- if or .Values.autoscaling.enabled (gt (int .Values.replicas) 1) }}true{{ end -}}
{{- end -}}

{{- define "reflexd.proxied" -}}
{{- if and (include "reflexd.several" .) .Values.proxy.enabled }}true{{ end -}}
{{- end -}}

{{- define "reflexd.postgresql" -}}
{{- if or .Values.postgresql.uri .Values.postgresql.existingSecret }}true{{ end -}}
{{- end -}}

{{- define "reflexd.host" -}}
{{ include "reflexd.name" . }}.{{ .Release.Namespace }}.svc
{{- end -}}

{{- define "reflexd.tokensSecret" -}}
{{ .Values.auth.existingSecret | default (printf "%s-tokens" (include "reflexd.name" .)) }}
{{- end -}}

{{- define "reflexd.tlsSecret" -}}
{{ .Values.tls.existingSecret | default (printf "%s-tls" (include "reflexd.name" .)) }}
{{- end -}}

{{/* Takes (list $ WITH_CA). The CA's own key stays out of every pod. */}}
{{- define "reflexd.tlsVolume" -}}
- name: tls
  secret:
    secretName: {{ include "reflexd.tlsSecret" (first .) | quote }}
    defaultMode: 288 # 0440
    items:
      - {key: tls.crt, path: tls.crt}
      - {key: tls.key, path: tls.key}
      {{- if last . }}
      - {key: ca.crt, path: ca.crt}
      {{- end }}
{{- end -}}

{{/* What the pods of both components share. Takes (list $ COMPONENT). */}}
{{- define "reflexd.pod" -}}
automountServiceAccountToken: false
# A Service named reflexd would set variables that start with REFLEXD_.
enableServiceLinks: false
{{- with (first .).Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with (first .).Values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
topologySpreadConstraints:
  - topologyKey: kubernetes.io/hostname
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "reflexd.selector" . | nindent 8 }}
{{- end -}}

{{- define "reflexd.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end -}}
