# Prometheus's alerting rules for what only Lockstep reports. They take each job to be one cluster.
groups:
  - name: lockstep
    rules:
      - alert: LockstepReplicasDiverged
        expr: sum by (job) (increase(lockstep_digest_mismatches_total[15m])) > 0
        labels: { severity: critical }
        annotations:
          summary: A replica's state differed from the others.
          description: It repairs itself. Keep the nodes' logs, check `lockstep replicas`, and report this as a bug.

      - alert: LockstepReplicaNotRepaired
        expr: max by (job, vhost, node) (lockstep_replica_diverged) == 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The replica of vhost '{{ $labels.vhost }}' on {{ $labels.node }} still differs from the others.

      - alert: LockstepAuditFailed
        expr: increase(lockstep_failed_audits_total[15m]) > 0
        labels: { severity: critical }
        annotations:
          summary: A self-check on {{ $labels.instance }} found a wrong counter.
          description: Keep the node's log, and report this as a bug.

      - alert: LockstepStaleAcks
        expr: max by (job, vhost) (increase(lockstep_stale_acks_dropped_total[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: Consumers of vhost '{{ $labels.vhost }}' acked messages that had been taken back.
          description: Those messages were delivered again. Look for a partition, or a consumer timeout that is too short.

      - alert: LockstepReplicaLagging
        expr: max by (job, vhost, node) (lockstep_replica_lag_entries) > 1000
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The replica of vhost '{{ $labels.vhost }}' on {{ $labels.node }} is {{ $value }} entries behind.

      - alert: LockstepNoLeader
        expr: max by (job, vhost) (lockstep_replica_leader) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: Vhost '{{ $labels.vhost }}' has no leader. An empty name stands for the cluster metadata.

      - alert: LockstepNodeUnreachable
        expr: min by (job, node) (lockstep_node_up) == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: Node {{ $labels.node }} does not answer another member.

      - alert: LockstepNodeNotReady
        expr: lockstep_ready == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is not ready for clients. Its /health/ready says why."

      - alert: LockstepAlarm
        expr: max by (job, node, resource) (lockstep_alarm) == 1
        labels: { severity: critical }
        annotations:
          summary: Node {{ $labels.node }} has a {{ $labels.resource }} alarm.

      - alert: LockstepLinkDown
        expr: max without (instance) (lockstep_link_up) == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The {{ $labels.kind }} '{{ $labels.name }}' of vhost '{{ $labels.vhost }}' is not connected.
