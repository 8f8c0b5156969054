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
{{- end }}
