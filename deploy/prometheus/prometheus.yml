# A whole configuration, or two blocks to add to yours. Every job's name must begin with "surety".
global:
  scrape_interval: 30s
  evaluation_interval: 30s

rule_files:
  - surety-views.yml
  - surety-alerts.yml

scrape_configs:
  # `surety serve` reports for all of its nodes. Nodes can be scraped too, on port 7462
  # (a bucket's manager on 7472); nothing then counts twice.
  - job_name: surety
    static_configs:
      - targets: ["127.0.0.1:7463"]

  # On another machine it has TLS. The certificate is in the data directory of `serve`, which also makes the token:
  #   sudo -u surety surety --data /var/lib/surety/serve token create prometheus --role metrics
  # - job_name: surety-remote
  #   scheme: https
  #   authorization:
  #     credentials_file: surety.token
  #   tls_config:
  #     ca_file: api_cert.pem
  #     server_name: surety
  #   static_configs:
  #     - targets: ["nas.lan:7463"]
