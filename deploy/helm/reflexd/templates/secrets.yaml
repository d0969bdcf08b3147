{{- /* What the chart makes up, it keeps from one upgrade to the next. */ -}}
{{- $name := include "reflexd.name" . }}
{{- $labels := include "reflexd.labels" (list . "server") }}

{{- if not (or .Values.auth.anonymous .Values.auth.existingSecret) }}
{{- $secret := include "reflexd.tokensSecret" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $secret).data | default dict }}
{{- $robot := get $kept "robot" | b64dec | default (randAlphaNum 40) }}
{{- $operator := get $kept "operator" | b64dec | default (randAlphaNum 40) }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $secret }}
  labels: {{- $labels | nindent 4 }}
data:
  robot: {{ b64enc $robot | quote }}
  operator: {{ b64enc $operator | quote }}
  tokens: {{ printf "robot robot %s\noperator operator %s\n" $robot $operator | b64enc | quote }}
{{- end }}

{{- if and .Values.tls.enabled (not .Values.tls.existingSecret) }}
{{- $secret := include "reflexd.tlsSecret" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $secret).data | default dict }}
{{- $host := include "reflexd.host" . }}
{{- $own := list $name (print $name "." .Release.Namespace) $host (print $host "." .Values.clusterDomain) }}
{{- if .Values.websocket.enabled }}
{{- $socket := print $name "-websocket" }}
{{- $inside := print $socket "." .Release.Namespace }}
{{- $own = concat $own (list $socket $inside (print $inside ".svc") (print $inside ".svc." .Values.clusterDomain)) }}
{{- end }}
{{- $hosts := concat $own (list "localhost" "127.0.0.1" .Values.tls.serverName) .Values.tls.hosts | compact | uniq }}
{{- $listed := join "," $hosts | b64enc }}
{{- if ne (get $kept "hosts") $listed }}
  {{- /* New names get a certificate from the same CA, which robots already trust. */}}
  {{- $ca := dict }}
  {{- if hasKey $kept "ca.key" }}
    {{- $ca = buildCustomCert (get $kept "ca.crt") (get $kept "ca.key") }}
  {{- else }}
    {{- $ca = genCA (print $name " CA") 3650 }}
  {{- end }}
  {{- $names := list }}
  {{- $addresses := list }}
  {{- range $hosts }}
    {{- if regexMatch "^[0-9.]+$|:" . }}
      {{- $addresses = append $addresses . }}
    {{- else }}
      {{- $names = append $names . }}
    {{- end }}
  {{- end }}
  {{- $leaf := genSignedCert $name $addresses $names 3650 $ca }}
  {{- $kept = dict "hosts" $listed "ca.crt" (b64enc $ca.Cert) "ca.key" (b64enc $ca.Key) "tls.crt" (b64enc $leaf.Cert) "tls.key" (b64enc $leaf.Key) }}
{{- end }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ $secret }}
  labels: {{- $labels | nindent 4 }}
data: {{- toYaml $kept | nindent 2 }}
{{- end }}

{{- with .Values.postgresql.uri }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}-postgresql
  labels: {{- $labels | nindent 4 }}
data:
  {{ quote $.Values.postgresql.secretKey }}: {{ b64enc . | quote }}
{{- end }}
