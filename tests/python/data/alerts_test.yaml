# For `promtool test rules`: each alert fires on its fault, and none without one.
rule_files: [../../../deploy/monitoring/alerts.yaml]

tests:
  - name: a healthy pair, after old faults
    interval: 1m
    input_series:
      - {series: 'up{job="reflexd", instance="a"}', values: 1x60}
      - {series: 'up{job="reflexd", instance="b"}', values: 1x50 0x3 1x5}
      - {series: 'up{job="other", instance="c"}', values: 0x60}
      - {series: 'reflexd_store_connected{job="reflexd", instance="a"}', values: 1x58 0 1}
      - {series: 'reflexd_requests_total{job="reflexd", method="StreamSteps", code="OK"}', values: 0+1000x60}
      - {series: 'reflexd_requests_total{job="reflexd", method="StreamSteps", code="NOT_FOUND"}', values: 0+5x60}
      - {series: 'reflexd_requests_total{job="reflexd", method="GetModel", code="NOT_FOUND"}', values: 0+500x60}
      - {series: 'reflexd_requests_total{job="reflexd", method="StreamSteps", code="OUT_OF_RANGE"}', values: 3x60}
      - {series: 'reflexd_requests_total{job="reflexd", method="StreamSteps", code="RESOURCE_EXHAUSTED"}', values: 3x60}
      - {series: 'reflexd_request_duration_seconds_bucket{job="reflexd", method="StreamSteps", le="0.01"}', values: 0+995x60}
      - {series: 'reflexd_request_duration_seconds_bucket{job="reflexd", method="StreamSteps", le="0.1"}', values: 0+1000x60}
      - {series: 'reflexd_request_duration_seconds_bucket{job="reflexd", method="StreamSteps", le="+Inf"}', values: 0+1000x60}
      - {series: 'reflexd_active_version{job="reflexd", instance="a", model="walk"}', values: 1x56 2x3}
      - {series: 'reflexd_active_version{job="reflexd", instance="b", model="walk"}', values: 1x57 2x2}
      - {series: 'reflexd_normalization_drift{job="reflexd", model="walk"}', values: 3x60}
      - {series: 'reflexd_gathered_rows{job="reflexd", model="walk"}', values: 12x60}
      - {series: 'reflexd_training_jobs{job="reflexd", state="failed"}', values: 2x60}
      - {series: 'reflexd_canary_ended{job="reflexd", model="walk"}', values: 0x10 1x50}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 58m, exp_samples: []}
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 60m, exp_samples: []}

  - name: no server
    interval: 1m
    input_series:
      - {series: 'up{job="reflexd", instance="a"}', values: 1 0x20}
    alert_rule_test:
      - alertname: ReflexdDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No server answers, so robots get no actions."}
      - alertname: ReflexdReplicaDown
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, job: reflexd, instance: a}
            exp_annotations: {summary: "a does not answer. Look for `failed` in its log."}

  - name: every other fault
    interval: 1m
    input_series:
      - {series: 'reflexd_store_connected{job="reflexd", instance="a"}', values: 0x40}
      - {series: 'reflexd_requests_total{job="reflexd", instance="a", method="ModelInfer", code="OK"}', values: 0+90x40}
      - {series: 'reflexd_requests_total{job="reflexd", instance="a", method="ModelInfer", code="RESOURCE_EXHAUSTED"}', values: 0+10x40}
      - {series: 'reflexd_requests_total{job="reflexd", instance="a", method="Evaluate", code="OUT_OF_RANGE"}', values: _x35 1x5}
      - {series: 'reflexd_request_duration_seconds_bucket{job="reflexd", instance="a", method="StreamSteps", le="0.01"}', values: 0+95x40}
      - {series: 'reflexd_request_duration_seconds_bucket{job="reflexd", instance="a", method="StreamSteps", le="0.1"}', values: 0+100x40}
      - {series: 'reflexd_request_duration_seconds_bucket{job="reflexd", instance="a", method="StreamSteps", le="+Inf"}', values: 0+100x40}
      - {series: 'reflexd_active_version{job="reflexd", instance="a", model="walk"}', values: 1x40}
      - {series: 'reflexd_active_version{job="reflexd", instance="b", model="walk"}', values: 2x40}
      - {series: 'reflexd_normalization_drift{job="reflexd", model="walk"}', values: 1.5x40}
      - {series: 'reflexd_gathered_rows{job="reflexd", model="walk"}', values: 20000x40}
      - {series: 'reflexd_training_jobs{job="reflexd", state="diverged"}', values: 0x35 1x5}
      - {series: 'reflexd_canary_ended{job="reflexd", model="walk"}', values: 0x35 1x5}
    alert_rule_test:
      - alertname: ReflexdStoreUnreachable
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, job: reflexd, instance: a}
            exp_annotations: {summary: "a has lost its database. It serves, but takes no changes."}
      - alertname: ReflexdStepsRefused
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: critical, job: reflexd}
            exp_annotations: {summary: "10% of steps are refused."}
      - alertname: ReflexdStepsSlow
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, job: reflexd, instance: a}
            exp_annotations: {summary: "One step in 100 takes over 10 ms on a."}
      - alertname: ReflexdResultNotFinite
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, job: reflexd}
            exp_annotations: {summary: "A model's result was not finite. Check its latest version and statistics."}
      - alertname: ReflexdLimitReached
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, job: reflexd, instance: a}
            exp_annotations: {summary: "a refused a call for lack of room. The caller's error names the limit."}
      - alertname: ReflexdReplicasDisagree
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, job: reflexd, model: walk}
            exp_annotations: {summary: "Replicas serve different versions of walk."}
      - alertname: ReflexdObservationsDrifted
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: info, job: reflexd, model: walk}
            exp_annotations: {summary: "An input of walk is over one stddev from the mean that it is normalized by."}
      - alertname: ReflexdCanaryEnded
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, job: reflexd, model: walk}
            exp_annotations: {summary: "The canary of walk has ended itself. reflexctl describe says why."}
      - alertname: ReflexdTrainingFailed
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: info, job: reflexd, state: diverged}
            exp_annotations: {summary: "A training job has diverged."}
