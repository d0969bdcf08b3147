# Prometheus rules for the servers of the job "reflexd". A status code has no
# series until it first occurs, which `increase` would miss; hence `unless`.
groups:
  - name: reflexd
    rules:
      - alert: ReflexdDown
        expr: absent(up{job="reflexd"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No server answers, so robots get no actions.

      - alert: ReflexdReplicaDown
        expr: up{job="reflexd"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Look for `failed` in its log."

      - alert: ReflexdStoreUnreachable
        expr: reflexd_store_connected{job="reflexd"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has lost its database. It serves, but takes no changes."

      # On a lossy link, up to a quarter of the requests are late copies of a step, which
      # are refused with FAILED_PRECONDITION and do no harm.
      - alert: ReflexdStepsRefused
        expr: |
          sum by (job) (rate(reflexd_requests_total{job="reflexd", method=~"EvaluateStep|StreamSteps|ModelInfer|ModelStreamInfer|infer", code!~"OK|FAILED_PRECONDITION"}[5m]))
            / sum by (job) (rate(reflexd_requests_total{job="reflexd", method=~"EvaluateStep|StreamSteps|ModelInfer|ModelStreamInfer|infer"}[5m]))
            > 0.01
          or sum by (job) (rate(reflexd_requests_total{job="reflexd", method=~"EvaluateStep|StreamSteps|ModelInfer|ModelStreamInfer|infer", code!="OK"}[5m]))
            / sum by (job) (rate(reflexd_requests_total{job="reflexd", method=~"EvaluateStep|StreamSteps|ModelInfer|ModelStreamInfer|infer"}[5m]))
            > 0.25
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of steps are refused."

      - alert: ReflexdStepsSlow
        expr: |
          histogram_quantile(0.99, sum by (job, instance, le) (
            rate(reflexd_request_duration_seconds_bucket{job="reflexd", method=~"EvaluateStep|StreamSteps|ModelInfer|ModelStreamInfer|infer"}[5m])
          )) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One step in 100 takes over 10 ms on {{ $labels.instance }}."

      - alert: ReflexdResultNotFinite
        expr: |
          count by (job) (
            increase(reflexd_requests_total{job="reflexd", code="OUT_OF_RANGE"}[10m]) > 0
            or (reflexd_requests_total{job="reflexd", code="OUT_OF_RANGE"} unless reflexd_requests_total{job="reflexd"} offset 10m)
          )
        labels: {severity: warning}
        annotations:
          summary: A model's result was not finite. Check its latest version and statistics.

      - alert: ReflexdLimitReached
        expr: |
          count by (job, instance) (
            increase(reflexd_requests_total{job="reflexd", code="RESOURCE_EXHAUSTED"}[10m]) > 0
            or (reflexd_requests_total{job="reflexd", code="RESOURCE_EXHAUSTED"} unless reflexd_requests_total{job="reflexd"} offset 10m)
          )
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused a call for lack of room. The caller's error names the limit."

      - alert: ReflexdReplicasDisagree
        expr: |
          max by (job, model) (reflexd_active_version{job="reflexd"})
            != min by (job, model) (reflexd_active_version{job="reflexd"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Replicas serve different versions of {{ $labels.model }}."

      - alert: ReflexdObservationsDrifted
        expr: |
          max by (job, model, version, layer) (
            reflexd_normalization_drift{job="reflexd"} and reflexd_gathered_rows{job="reflexd"} > 10000
          ) > 1
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "An input of {{ $labels.model }} is over one stddev from the mean that it is normalized by."

      - alert: ReflexdCanaryEnded
        expr: max by (job, model) (delta(reflexd_canary_ended{job="reflexd"}[15m]) > 0 and reflexd_canary_ended{job="reflexd"} == 1)
        labels: {severity: warning}
        annotations:
          summary: "The canary of {{ $labels.model }} has ended itself. reflexctl describe says why."

      - alert: ReflexdTrainingFailed
        expr: max by (job, state) (delta(reflexd_training_jobs{job="reflexd", state=~"failed|diverged"}[15m])) > 0
        labels: {severity: info}
        annotations:
          summary: "A training job has {{ $labels.state }}."
