# Scrapes three nodes that were started with --metrics-addr 0.0.0.0:15692. See docs/monitoring.md.
global:
  scrape_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: lockstep
    static_configs:
      - targets: ["n1:15692", "n2:15692", "n3:15692"]
