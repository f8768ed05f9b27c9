groups:
  - name: borough
    rules:
      - alert: BoroughPlaneDown
        expr: up{job="borough"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Prometheus cannot scrape the plane {{ $labels.plane }}
          description: New pods wait for it, and certificates are not renewed. Run `borough check`, and see that the scraper still has its grant.
      - alert: BoroughCaFailing
        expr: borough_ca_concerns{severity="failure"} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The CA of {{ $labels.plane }} is lost, has expired or cannot be stored
          description: Do not restart the plane. Run `borough ca status` for the repair.
      - alert: BoroughCaNeedsCare
        expr: borough_ca_concerns{severity="warning"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The CA of {{ $labels.plane }} has a problem that will not mend itself
          description: Run `borough ca status`.
      - alert: BoroughProxyCertificateExpiring
        expr: borough_proxy_certificate_expiry_timestamp_seconds - time() < 3600
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A proxy in {{ $labels.namespace }} has not renewed its certificate
          description: Its calls fail once that expires. Run `borough check -n {{ $labels.namespace }}`.
      - alert: BoroughProxiesDisconnected
        expr: borough_proxies{state="disconnected"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Proxies in {{ $labels.namespace }} are not connected to the plane
          description: Run `borough check -n {{ $labels.namespace }}`.
      - alert: BoroughWatchFailing
        expr: borough_watch_errors > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The plane's view of {{ $labels.namespace }} is out of date
          description: Run `borough check -n {{ $labels.namespace }}`.
      - alert: BoroughStateNotStored
        expr: borough_state_stored == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The plane {{ $labels.plane }} cannot store its state
          description: No namespace can join until then. Run `borough check`.
      - alert: BoroughDocumentRejected
        expr: borough_documents{state="rejected"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A document in {{ $labels.namespace }} is rejected
          description: Run `borough check -n {{ $labels.namespace }}`.
      - alert: BoroughPolicyNotInForce
        expr: borough_documents{state="not_in_force"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A pod in {{ $labels.namespace }} has calls that go round its enforcing Policy or Egress
          description: Run `borough check -n {{ $labels.namespace }}`.
      - alert: BoroughPeerDisconnected
        expr: borough_peer_connected == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The plane {{ $labels.plane }} cannot follow its peer {{ $labels.peer }}
          description: Calls go to its last known endpoints. Run `borough federation status`.
      - alert: BoroughCertificatesRefused
        expr: sum by (plane) (rate(borough_certificates_refused_total[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The plane {{ $labels.plane }} keeps refusing certificates
          description: Its audit trail says who asks, and why they are refused.
      - alert: BoroughPartyLimited
        expr: borough_limited == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The plane {{ $labels.plane }} holds {{ $labels.party }} to its limit on {{ $labels.limit }}
          description: If that is a member, run `borough check -n {{ $labels.party }}`.
      - alert: BoroughRequestsFailing
        expr: |
          sum by (plane, namespace, workload) (rate(borough_requests_total{direction="inbound", result="failure"}[5m]))
            / sum by (plane, namespace, workload) (rate(borough_requests_total{direction="inbound"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of the requests to {{ $labels.namespace }}/{{ $labels.workload }} fail
          description: Run `borough tap workload/{{ $labels.workload }} -n {{ $labels.namespace }} --failures`.
