global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: headrace
    authorization: # an operator's key; a gateway with no keys ignores it
      credentials_file: /etc/prometheus/headrace-key
    static_configs:
      - targets: ["gateway:8000"] # any one gateway answers for the whole deployment
