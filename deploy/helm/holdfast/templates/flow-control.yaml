{{- if .Values.flowControl.enabled }}
{{- $hub := dict "kind" "ServiceAccount" "serviceAccount" (dict "name" "holdfast-cloud" "namespace" .Release.Namespace) }}
{{- $edges := dict "kind" "Group" "group" (dict "name" "holdfast:edges") }}
# Without these, edges queue with people, and the hub with all workloads. Kubelets keep Kubernetes' own levels for nodes.
{{- range $name, $subject := dict "holdfast-cloud" $hub "holdfast-edges" $edges }}
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: PriorityLevelConfiguration
{{ include "holdfast.metadata" (list $ $name "") }}
spec:
  type: Limited
  limited:
    nominalConcurrencyShares: 20
    lendablePercent: 50
    limitResponse:
      type: Queue
      queuing: {queues: 128, handSize: 6, queueLengthLimit: 100}
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
{{ include "holdfast.metadata" (list $ $name "") }}
spec:
  # Before Kubernetes' own for all service accounts, at 9000.
  matchingPrecedence: 8000
  priorityLevelConfiguration: {name: {{ $name }}}
  distinguisherMethod: {type: {{ eq $name "holdfast-edges" | ternary "ByUser" "ByNamespace" }}}
  rules:
    - subjects: [{{ toJson $subject }}]
      resourceRules:
        - {verbs: ["*"], apiGroups: ["*"], resources: ["*"], namespaces: ["*"], clusterScope: true}
      nonResourceRules:
        - {verbs: ["*"], nonResourceURLs: ["*"]}
{{- end }}
{{- end }}
