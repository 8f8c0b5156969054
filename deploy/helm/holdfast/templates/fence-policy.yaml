{{- if .Values.kubelet.enabled }}
# A device may still run a pod that the cluster no longer has. If that pod must not run twice, the hub keeps a Lease for it,
# and its successors may go only to the devices that hold that Lease. This is checked once for each such Lease.
{{- $leases := printf "{parameterNotFoundAction: Allow, namespace: %q, selector: {matchExpressions: [{key: holdfast.io/fence, operator: Exists}]}}" .Release.Namespace }}
{{- /* kube-apiserver stops following Leases for good once no policy names them, so this one outlasts an uninstall. */}}
{{ include "holdfast.policy" (list $ "holdfast-fences" $leases) | replace "\nmetadata:\n" "\nmetadata:\n  annotations: {helm.sh/resource-policy: keep}\n" }}
  paramKind: {apiVersion: coordination.k8s.io/v1, kind: Lease}
  # A malformed Lease must not stop all scheduling.
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods, pods/binding, bindings], operations: [CREATE]}
  matchConditions:
    - {name: names-a-node, expression: "request.kind.kind == 'Binding' || has(dyn(object).spec.nodeName)"}
    - {name: is-in-its-namespace, expression: "params.metadata.labels['holdfast.io/fence'] == request.namespace"}
  variables:
    - {name: name, expression: object.metadata.name}
    - {name: node, expression: "request.kind.kind == 'Binding' ? dyn(object).target.name : dyn(object).spec.nodeName"}
    - {name: workload, expression: "params.metadata.annotations['holdfast.io/workload'].split('/')[2] + '-'"}
    # A Deployment's pods are named after it and the hash of their template. Five characters follow the first 58 of that.
    - name: isFenced
      expression: >-
        'holdfast.io/pod' in params.metadata.annotations ? variables.name == params.metadata.annotations['holdfast.io/pod'] :
        size(variables.workload) >= 58 ? variables.name.startsWith(variables.workload.substring(0, 58)) :
        variables.name.startsWith(variables.workload) && variables.name.substring(size(variables.workload)).matches(
          size(variables.name) == 63 ? '^[4-9bcdf]+-?[a-z0-9]{5}$' : '^[4-9bcdf]{4,10}-[a-z0-9]{5}$')
  validations:
    # Each holder's name is a key of that JSON, and is followed by its connection's time.
    - expression: >-
        !variables.isFenced ||
        params.metadata.annotations['holdfast.io/holders'].contains('"' + variables.node + '":{"connectedAt"') ||
        params.metadata.annotations[?'holdfast.io/finished'].orValue('').contains('"' + variables.node + '":{"hasVacancy":true')
      messageExpression: >-
        params.spec.?holderIdentity.orValue('') == '' ?
        'the pods before it may still run on several devices; give one that is switched off the taint node.kubernetes.io/out-of-service' :
        'the pod before it may still run on ' + params.spec.holderIdentity + '; if that device is switched off: kubectl -n ' +
        params.metadata.namespace + ' delete lease ' + params.metadata.name
      reason: Forbidden
{{- end }}
