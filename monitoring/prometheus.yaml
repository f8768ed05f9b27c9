# Scrapes the plane team-a/main. docs/metrics.md has the volume that holds the two files.
rule_files:
  - alerts.yaml

scrape_configs:
  - job_name: borough
    scrape_interval: 15s
    scheme: https
    # The series say which namespace they are of, whatever labels the target has.
    honor_labels: true
    authorization:
      credentials_file: /var/run/borough/token
    tls_config:
      ca_file: /var/run/borough/roots.pem
      server_name: borough-main.team-a.svc
    static_configs:
      - targets: ["borough-main.team-a.svc:7443"]
        labels:
          plane: team-a/main
