{{/*
CoreDNS's DaemonSet. A policy compares the hub's writes with this pod as the apiserver has completed it, so the defaults
are written out.
*/}}
{{- define "holdfast.dns.daemonSet" -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: holdfast-dns
  namespace: kube-system
  labels: {app.kubernetes.io/name: holdfast-dns}
  annotations: {helm.sh/resource-policy: keep, holdfast.io/rollout: paced}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: holdfast-dns}
  # The hub paces its updates. A rolling update would delete the pods of offline nodes, which an agent of 0.2 does not hold.
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels: {app.kubernetes.io/name: holdfast-dns}
    spec:
      serviceAccountName: holdfast-dns
      priorityClassName: system-node-critical
      nodeSelector: {holdfast.io/edge: "true"}
      tolerations: [{operator: Exists}]
      {{- with .Values.dns.pullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      enableServiceLinks: false
      hostNetwork: true
      dnsPolicy: Default
      # It comes after the device's own. CoreDNS does not start without any, and a device that boots offline may have none.
      dnsConfig: {nameservers: [127.0.0.53]}
      volumes:
        - {name: config, configMap: {name: holdfast-dns, defaultMode: 420}}
      containers:
        - name: coredns
          image: {{ .Values.dns.image | quote }}
          imagePullPolicy: IfNotPresent
          args: [-conf, /etc/coredns/Corefile]
          volumeMounts:
            - {name: config, mountPath: /etc/coredns, readOnly: true}
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: 10553, path: /ready, scheme: HTTP}
            timeoutSeconds: 1
            periodSeconds: 10
            successThreshold: 1
            failureThreshold: 3
          resources:
            requests: {cpu: 20m, memory: 32Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [NET_BIND_SERVICE]}
          terminationMessagePath: /dev/termination-log
          terminationMessagePolicy: File
      restartPolicy: Always
      schedulerName: default-scheduler
      securityContext: {}
      serviceAccount: holdfast-dns
      terminationGracePeriodSeconds: 30
{{- end }}
