{{- if .Values.kubelet.enabled }}
# A cloud provider's controller deletes a Node that is not Ready and that it does not know, and the pods go with it.
{{ include "holdfast.policy" (list $ "holdfast-keep-nodes" "") }}
  matchConstraints:
    objectSelector:
      matchLabels: {holdfast.io/edge: "true"}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [DELETE]}
  validations:
    - expression: >-
        !request.userInfo.username.matches(
          '^system:serviceaccount:kube-system:|controller-manager|cloud-provider|^eks:|^aksService$')
      message: this Node is an edge's and may only be offline, so the cluster's controllers may not delete it
      reason: Forbidden
---
# Without its label, the Node of a revoked device would count as the cloud's, and all shops would be led to its pods.
{{ include "holdfast.policy" (list $ "holdfast-keep-edge-label" "") }}
  matchConstraints:
    objectSelector:
      matchLabels: {holdfast.io/edge: "true"}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes, nodes/status], operations: [UPDATE]}
  matchConditions:
    - {name: is-a-node, expression: "request.userInfo.username.startsWith('system:node:')"}
  validations:
    - expression: "object.metadata.?labels['holdfast.io/edge'].orValue('') == 'true'"
      message: a node may not remove its label holdfast.io/edge
      reason: Forbidden
{{- end }}
