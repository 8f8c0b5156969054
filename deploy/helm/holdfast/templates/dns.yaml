{{- if include "holdfast.isOn" (list $ "dns") }}
{{- if not .Values.kubelet.enabled }}{{ fail "dns.enabled needs kubelet.enabled: CoreDNS runs on the nodes of edges" }}{{ end }}
{{- /* A pod on the host's network needs the privileged Pod Security level, which kube-system has. */}}
{{- $namespace := "kube-system" }}
{{- $upstreams := .Values.dns.upstreams | default (list "/etc/resolv.conf") | join " " }}
apiVersion: v1
kind: ServiceAccount
{{ include "holdfast.dns.metadata" (list $ $namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "holdfast.dns.metadata" (list $ "") }}
rules:
  - {apiGroups: [""], resources: [namespaces, services], verbs: [list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
{{ include "holdfast.dns.metadata" (list $ "") }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: holdfast-dns}
subjects:
  - {kind: ServiceAccount, name: holdfast-dns, namespace: {{ $namespace }}}
---
apiVersion: v1
kind: ConfigMap
{{ include "holdfast.dns.metadata" (list $ $namespace) }}
data:
  Corefile: |
    . {
        # Behind an edge, this is the edge's address on the device.
        bind {$KUBERNETES_SERVICE_HOST}
        ready 127.0.0.1:10553
        reload
        errors {
            consolidate 10m ".*"
        }
        # A pod tries a cluster name with the device's search domains too. That must not wait for a resolver that is gone.
        template ANY ANY {
            match "[.]{{ .Values.dns.domain | replace "." "[.]" }}[.].+"
            rcode NXDOMAIN
            fallthrough
        }
        kubernetes {{ .Values.dns.domain }} in-addr.arpa ip6.arpa {
            pods insecure
            fallthrough in-addr.arpa ip6.arpa
        }
        forward . {{ $upstreams }} {
            policy sequential
            max_concurrent 1000
        }
    }
---
apiVersion: apps/v1
kind: DaemonSet
{{ include "holdfast.dns.metadata" (list $ $namespace) }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: holdfast-dns}
  # A rolling update deletes the pods of offline nodes first. A link that returns for a moment would then leave a node without DNS.
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels: {app.kubernetes.io/name: holdfast-dns}
    spec:
      serviceAccountName: holdfast-dns
      priorityClassName: system-node-critical
      nodeSelector: {holdfast.io/edge: "true"}
      tolerations: [{operator: Exists}]
      imagePullSecrets: {{ toJson .Values.dns.pullSecrets }}
      enableServiceLinks: false
      hostNetwork: true
      dnsPolicy: Default
      # It comes after the device's own. CoreDNS does not start without any, and a device that boots offline may have none.
      dnsConfig: {nameservers: [127.0.0.53]}
      volumes:
        - {name: config, configMap: {name: holdfast-dns}}
      containers:
        - name: coredns
          image: {{ .Values.dns.image | quote }}
          imagePullPolicy: IfNotPresent
          args: [-conf, /etc/coredns/Corefile]
          volumeMounts:
            - {name: config, mountPath: /etc/coredns, readOnly: true}
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: 10553, path: /ready}
          resources:
            requests: {cpu: 20m, memory: 32Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [NET_BIND_SERVICE]}
{{- end }}
