apiVersion: 1
providers:
  - name: ticktrace
    type: file
    options:
      path: /etc/dashboards
