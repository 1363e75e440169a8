apiVersion: 1
providers:
  - name: Headrace
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
