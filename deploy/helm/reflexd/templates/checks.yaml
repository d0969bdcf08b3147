{{- /* Values that are each valid, but do not go together. */ -}}
{{- with .Values }}
{{- if and (include "reflexd.several" $) (not (include "reflexd.postgresql" $)) }}
{{- fail "several replicas share their models through PostgreSQL: set postgresql.uri or postgresql.existingSecret" }}
{{- end }}
{{- if and .postgresql.uri .postgresql.existingSecret }}
{{- fail "set only one of postgresql.uri and postgresql.existingSecret" }}
{{- end }}
{{- if and .auth.anonymous .auth.existingSecret }}
{{- fail "set only one of auth.anonymous and auth.existingSecret" }}
{{- end }}
{{- if and (not .tls.enabled) (or .tls.existingSecret .tls.requireClientCertificate) }}
{{- fail "tls.existingSecret and tls.requireClientCertificate need tls.enabled" }}
{{- end }}
{{- if and .tls.requireClientCertificate (include "reflexd.proxied" $) }}
{{- fail "the proxy ends TLS to read the routing header, so replicas see no client's certificate: use tokens in place of tls.requireClientCertificate" }}
{{- end }}
{{- if and .autoscaling.enabled (gt (int .autoscaling.minReplicas) (int .autoscaling.maxReplicas)) }}
{{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas" }}
{{- end }}
{{- end }}
