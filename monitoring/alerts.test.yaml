# promtool test rules monitoring/alerts.test.yaml
rule_files: [alerts.yaml]

tests:
  - name: a sound plane raises nothing
    interval: 1m
    input_series:
      - {series: 'up{job="borough"}', values: 1x40}
      - {series: 'borough_ca_concerns{severity="failure"}', values: 0x40}
      - {series: 'borough_ca_concerns{severity="warning"}', values: 0x30 1x5 0x5}
      - {series: 'borough_proxy_certificate_expiry_timestamp_seconds{namespace="shop"}', values: 86400x40}
      - {series: 'borough_proxies{namespace="shop", state="disconnected"}', values: 0x30 1x5 0x5}
      - {series: 'borough_watch_errors{namespace="shop"}', values: 0x40}
      - {series: 'borough_state_stored', values: 1x40}
      - {series: 'borough_documents{namespace="shop", state="rejected"}', values: 0x40}
      - {series: 'borough_documents{namespace="shop", state="not_in_force"}', values: 0x40}
      - {series: 'borough_peer_connected{peer="bank"}', values: 1x40}
      - {series: 'borough_certificates_refused_total{code="PermissionDenied"}', values: 0+1x40}
      - {series: 'borough_requests_total{namespace="shop", workload="api", direction="inbound", result="success"}', values: 0+600x40}
      - {series: 'borough_requests_total{namespace="shop", workload="api", direction="inbound", result="failure"}', values: 0+6x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 35m
        exp_samples: []

  - name: each fault raises its alert
    interval: 1m
    input_series:
      - {series: 'up{job="borough"}', values: 0x40}
      - {series: 'borough_ca_concerns{severity="failure"}', values: 1x40}
      - {series: 'borough_ca_concerns{severity="warning"}', values: 1x40}
      - {series: 'borough_proxy_certificate_expiry_timestamp_seconds{namespace="shop"}', values: 3000x40}
      - {series: 'borough_proxies{namespace="shop", state="disconnected"}', values: 1x40}
      - {series: 'borough_watch_errors{namespace="shop"}', values: 1x40}
      - {series: 'borough_state_stored', values: 0x40}
      - {series: 'borough_documents{namespace="shop", state="rejected"}', values: 1x40}
      - {series: 'borough_documents{namespace="shop", state="not_in_force"}', values: 1x40}
      - {series: 'borough_peer_connected{peer="bank"}', values: 0x40}
      - {series: 'borough_certificates_refused_total{code="PermissionDenied"}', values: 0+60x40}
      - {series: 'borough_requests_total{namespace="shop", workload="api", direction="inbound", result="success"}', values: 0+600x40}
      - {series: 'borough_requests_total{namespace="shop", workload="api", direction="inbound", result="failure"}', values: 0+60x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="BoroughPlaneDown"}', value: 1}
          - {labels: '{alertname="BoroughCaFailing"}', value: 1}
          - {labels: '{alertname="BoroughCaNeedsCare"}', value: 1}
          - {labels: '{alertname="BoroughProxyCertificateExpiring"}', value: 1}
          - {labels: '{alertname="BoroughProxiesDisconnected"}', value: 1}
          - {labels: '{alertname="BoroughWatchFailing"}', value: 1}
          - {labels: '{alertname="BoroughStateNotStored"}', value: 1}
          - {labels: '{alertname="BoroughDocumentRejected"}', value: 1}
          - {labels: '{alertname="BoroughPolicyNotInForce"}', value: 1}
          - {labels: '{alertname="BoroughPeerDisconnected"}', value: 1}
          - {labels: '{alertname="BoroughCertificatesRefused"}', value: 1}
          - {labels: '{alertname="BoroughRequestsFailing"}', value: 1}
