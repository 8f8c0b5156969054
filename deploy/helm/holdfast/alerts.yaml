# Prometheus alert rules. The chart's monitoring.alerts installs them; a plain Prometheus can load this file as it is.
groups:
  - name: holdfast
    rules:
      - alert: HoldfastCloudDown
        expr: absent(holdfast_cloud_connections)
        for: 5m
        labels: {severity: critical}
        annotations: {summary: No cloud replica reports. Edges serve what they have stored.}
      - alert: HoldfastFleetDisconnected
        expr: sum(holdfast_cloud_connections) < 0.5 * sum(holdfast_cloud_connections offset 1h)
        for: 10m
        labels: {severity: warning}
        annotations: {summary: Fewer than half as many edges are connected as an hour ago.}
      - alert: HoldfastEdgeDown
        expr: max by (edge) (holdfast_cloud_edge_link_up) == 0
        for: 1h
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.edge }} has not been connected for an hour."}
      - alert: HoldfastEdgeUnhealthy
        # What an edge has said before its link fell may no longer hold.
        expr: max by (edge) (holdfast_cloud_edge_unhealthy_pods) > 0 and max by (edge) (max_over_time(holdfast_cloud_edge_link_up[10m])) == 1
        for: 15m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.edge }} has unhealthy pods. See kubectl describe edgenode {{ $labels.edge }}."}
      - alert: HoldfastRecoveryRequested
        expr: max by (edge) (holdfast_cloud_edge_recovery_requested) > 0
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.edge }} cannot unseal its data, or its disk was copied. See kubectl describe edgenode {{ $labels.edge }}."}
      - alert: HoldfastMessagesSetAside
        expr: max by (edge) (holdfast_cloud_edge_messages_set_aside) > 0
        labels: {severity: warning}
        annotations: {summary: "A Service has refused messages of {{ $labels.edge }}. See holdfast-edge outbox list there."}
      - alert: HoldfastApplicationsFail
        expr: sum by (outcome) (rate(holdfast_cloud_applications_total{outcome=~"not_replicable|limited|unavailable"}[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: Edges cannot follow what they read. See kubectl describe edgenode and the cloud's log.}
      - alert: HoldfastNodeNotOfflineReady
        expr: max(holdfast_cloud_nodes_not_offline_ready) > 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: A node has a pod that would not start after a reboot offline. See kubectl get edgenodes.}
      - alert: HoldfastNodeLowOnDisk
        expr: max(holdfast_cloud_nodes_low_on_disk) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: A node's disk is 85% full or more. See the condition LowDiskSpace of the EdgeNodes.}
      - alert: HoldfastReplicaOld
        expr: holdfast_edge_replica_age_seconds > 86400
        labels: {severity: warning}
        annotations: {summary: An edge serves data that is over a day old. See holdfast-edge status.}
      - alert: HoldfastStoreNotWritable
        expr: holdfast_edge_store_writable == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: An edge cannot write its store. Check its disk.}
