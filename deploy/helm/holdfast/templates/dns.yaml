{{- if include "holdfast.isOn" (list $ "dns") }}
{{- if not .Values.kubelet.enabled }}{{ fail "dns.enabled needs kubelet.enabled: CoreDNS runs on the nodes of edges" }}{{ end }}
{{- /* A pod on the host's network needs the privileged Pod Security level, which kube-system has. */}}
{{- $namespace := "kube-system" }}
{{- $upstreams := .Values.dns.upstreams | default (list "/etc/resolv.conf") | join " " }}
apiVersion: v1
kind: ServiceAccount
{{ include "holdfast.addon.metadata" (list $ "holdfast-dns" $namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "holdfast.addon.metadata" (list $ "holdfast-dns" "") }}
rules:
  - {apiGroups: [""], resources: [namespaces, services], verbs: [list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
{{ include "holdfast.addon.metadata" (list $ "holdfast-dns" "") }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: holdfast-dns}
subjects:
  - {kind: ServiceAccount, name: holdfast-dns, namespace: {{ $namespace }}}
---
apiVersion: v1
kind: ConfigMap
{{ include "holdfast.addon.metadata" (list $ "holdfast-dns" $namespace) }}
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
  # The hub makes the DaemonSet from this. Helm would wait for its pods, and in a fleet some shop is always offline.
  daemonset.json: {{ include "holdfast.dns.daemonSet" $ | fromYaml | toJson | quote }}
---
{{ include "holdfast.addon.rights" (list $ "holdfast-dns" "holdfast-cloud-dns") }}
{{- /* Helm deletes what a chart no longer has, here with every shop's DNS, unless it is marked to be kept. */}}
{{- $present := lookup "apps/v1" "DaemonSet" $namespace "holdfast-dns" }}
{{- if and $present (not (dig "metadata" "annotations" "helm.sh/resource-policy" "" $present)) }}
---
{{ include "holdfast.dns.daemonSet" $ }}
{{- end }}
{{- end }}
