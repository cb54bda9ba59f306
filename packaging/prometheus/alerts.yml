# Example alert rules for Sluice. docs/monitoring.md describes the metrics.
groups:
  - name: sluice-server
    rules:
      - alert: SluiceHasNoIssuer
        expr: max(sluice_issuer) == 0 or absent(sluice_issuer)
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "No server is issuing programs. Machines keep their rules, but nothing can be changed or blocked."}
      - alert: SluiceCannotStore
        expr: increase(sluice_commit_failures_total[5m]) > 0
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} could not store a change. Check its disk or its database."}
      - alert: SluiceCertificateExpires
        expr: sluice_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        labels: {severity: warning}
        annotations: {summary: "The certificate given to {{ $labels.instance }} with --tls-cert expires within a week."}
      - alert: SluiceTokensAreRefused
        expr: sum(rate(sluice_requests_total{code=~"401|403|429"}[10m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The server keeps turning requests away. Look for an expired token, a retired machine or a stranger."}

  - name: sluice-fleet
    rules:
      - alert: SluiceDeviceLags
        expr: sluice_device_lag_seconds > 300
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.device }} has not confirmed its program for {{ $value | humanizeDuration }}."}
      - alert: SluiceOpeningsAreHeld
        expr: sluice_hold_age_seconds > 600
        labels: {severity: warning}
        annotations: {summary: "Openings have been held for {{ $value | humanizeDuration }}. \"sluice status\" says for whom."}
      - alert: SluiceDeviceFailed
        expr: sluice_device_failed == 1
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.device }} is not taking its program. \"sluice status\" says why."}
      - alert: SluiceDeviceOffline
        expr: sluice_device_online == 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.device }} gets no changes, members or blocks."}
      - alert: SluiceDevicePaused
        expr: sluice_device_paused == 1
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.device }} is paused, and filters nothing."}
      - alert: SluiceGuaranteeWaived
        expr: sluice_device_skipped == 1
        for: 1h
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.device }} is still skipped. Bring it back, or retire it."}
      - alert: SluiceDrift
        expr: increase(sluice_device_drift_repairs_total[15m]) > 0
        labels: {severity: warning}
        annotations: {summary: "Another program has changed the rules on {{ $labels.device }}, and they were put back."}
      - alert: SluiceGroupIsStale
        expr: sluice_group_stale == 1
        for: 1h
        labels: {severity: warning}
        annotations: {summary: "Group {{ $labels.group }} cannot be refreshed, and keeps its last members."}

  # For agents that run with --metrics, which is the only way to watch a machine that has no server.
  - name: sluice-agent
    rules:
      - alert: SluiceRulesNotInForce
        expr: sluice_agent_rules_in_force == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} is not running its whole program. \"sluice status --local\" there says why."}
