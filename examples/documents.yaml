# For the plane team-a/main: borough render -n team-a examples/documents.yaml
apiVersion: borough.mesh/v1
kind: Member
metadata:
  name: team-a-staging
---
apiVersion: borough.mesh/v1
kind: Federation
metadata:
  name: team-b
spec:
  trustDomain: main.team-b.borough
  endpoint: borough-main.team-b.svc:7444
  cluster: same
  namespaces: [team-b]
  exports: [team-a/api]
  # Put the `roots` of the peer's bundle here. The key of this example's root was never kept.
  roots:
    spiffe_sequence: 1
    keys:
    - use: x509-svid
      kty: EC
      crv: P-256
      x: "A3uUukIGd0bNrPn65AzTzYcgXF4RbANe8iV6vRrByHk"
      "y": "rzVWTNyC2ca9tL2xrc_wfUrTeckVlUIVaYU4sOI2vdo"
      x5c: ["MIIB4zCCAYqgAwIBAgIUXgyM+Eq/NXnldi0qpXWi6ghR03swCgYIKoZIzj0EAwIwKTEQMA4GA1UECgwHQm9yb3VnaDEVMBMGA1UEAwwMRXhhbXBsZSByb290MCAXDTI2MTIyNTEyMDIyNVoYDzIxMjYxMjAxMTIwMjI1WjApMRAwDgYDVQQKDAdCb3JvdWdoMRUwEwYDVQQDDAxFeGFtcGxlIHJvb3QwWTATBgcqhkjOPQIBBggqhkjOPQMBBwNCAAQDe5S6QgZ3Rs2s+frkDNPNhyBcXhFsA17yJXq9GsHIea81VkzcgtnGvbS9sa3P8H1K03nJFZVCFWmFOLDiNr3ao4GNMIGKMB0GA1UdDgQWBBSwgXdd6U95LbhFUud20Mmn0WKN0jAfBgNVHSMEGDAWgBSwgXdd6U95LbhFUud20Mmn0WKN0jAPBgNVHRMBAf8EBTADAQH/MCcGA1UdEQQgMB6GHHNwaWZmZTovL21haW4udGVhbS1iLmJvcm91Z2gwDgYDVR0PAQH/BAQDAgEGMAoGCCqGSM49BAMCA0cAMEQCIQCAaM5DXe/7I2/PM5BdtlqJ7YwjADTs5o48SUbyvLyQQAIfdq7Np75o8yS3qt+sCCRjVKzdJBKr8e7PJr2vnzlkHw=="]
