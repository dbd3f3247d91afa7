"""Grafana's dashboards. `make dashboards` writes them into the chart."""
