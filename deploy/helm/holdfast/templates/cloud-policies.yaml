# What RBAC cannot say of the hub's rights. These are there whatever the values are: a policy takes a moment to count,
# so it must be in force before a right that it limits is given.
{{ include "holdfast.policy" (list $ "holdfast-cloud-role" "") }}
  matchConstraints:
    resourceRules:
      - apiGroups: [rbac.authorization.k8s.io]
        apiVersions: [v1]
        resources: [clusterroles]
        resourceNames: [holdfast-cloud-nodes]
        operations: [UPDATE]
  matchConditions: [{{ include "holdfast.isHub" $ }}]
  variables:
    - {name: rules, expression: "has(object.rules) && dyn(object.rules) != null ? object.rules : []"}
  validations:
    - expression: >-
        {{ include "holdfast.sameBut" (list "object" "oldObject" (list "metadata" "rules")) }} &&
        {{ include "holdfast.sameBut" (list "object.metadata" "oldObject.metadata" (list "managedFields")) }}
      message: the hub may change nothing of its role but the rules
      reason: Forbidden
    # A rule without names would be one for all users.
    - expression: >-
        size(variables.rules) <= 1 && variables.rules.all(rule,
          size(dyn(rule)) == 4 && has(rule.apiGroups) && has(rule.resources) && has(rule.resourceNames) &&
          rule.apiGroups == [''] && rule.resources == ['users'] && rule.verbs == ['impersonate'] &&
          size(rule.resourceNames) > 0 && rule.resourceNames.all(user, user.startsWith('system:node:')))
      message: the hub's role may have one rule, which lets it impersonate nodes by name
      reason: Forbidden
---
# This one is checked once for each Node that is no edge's.
{{ include "holdfast.policy" (list $ "holdfast-cloud-node-names" `{parameterNotFoundAction: Allow, selector: {matchExpressions: [{key: holdfast.io/edge, operator: NotIn, values: ["true"]}]}}`) }}
  paramKind: {apiVersion: v1, kind: Node}
  matchConstraints:
    resourceRules:
      - apiGroups: [rbac.authorization.k8s.io]
        apiVersions: [v1]
        resources: [clusterroles]
        resourceNames: [holdfast-cloud-nodes]
        operations: [UPDATE]
  matchConditions: [{{ include "holdfast.isHub" $ }}]
  variables:
    - {name: user, expression: "'system:node:' + params.metadata.name"}
  validations:
    - expression: >-
        !({{ include "holdfast.roleHas" (list "object" "variables.user") }}) ||
        {{ include "holdfast.roleHas" (list "oldObject" "variables.user") }}
      messageExpression: "'the Node ' + params.metadata.name + ' lacks the label holdfast.io/edge=true'"
      reason: Forbidden
---
# The hub could take a name, or make its Node, before the cloud's node of that name comes. That one must not become Ready
# then. The hub's own requests have the group holdfast:nodes.
{{ include "holdfast.policy" (list $ "holdfast-taken-node-names" "{parameterNotFoundAction: Allow, name: holdfast-cloud-nodes}") }}
  paramKind: {apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes, nodes/status], operations: [CREATE, UPDATE]}
  matchConditions:
    - name: is-a-kubelet-without-an-edge
      expression: "'system:nodes' in request.userInfo.groups && !('holdfast:nodes' in request.userInfo.groups)"
  validations:
    - expression: >-
        !({{ include "holdfast.roleHas" (list "params" "request.userInfo.username") }})
      messageExpression: "'an edge has this name; to free it: kubectl delete edgenode ' + object.metadata.name"
      reason: Forbidden
    - expression: "oldObject == null || oldObject.metadata.?labels[?'holdfast.io/edge'].orValue('') != 'true'"
      message: this Node has the label holdfast.io/edge=true, so only a kubelet behind an edge may use it
      reason: Forbidden
---
# Many clusters sign a node's request for a client certificate unasked. That would outlast the edge's revocation.
# With kubelet.nodeNames, the names are in the hub's main role.
{{- $role := ternary "holdfast-cloud-nodes" "holdfast-cloud" (empty .Values.kubelet.nodeNames) }}
{{ include "holdfast.policy" (list $ "holdfast-node-certificates" (printf "{parameterNotFoundAction: Allow, name: %s}" $role)) }}
  paramKind: {apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole}
  matchConstraints:
    resourceRules:
      - {apiGroups: [certificates.k8s.io], apiVersions: [v1], resources: [certificatesigningrequests], operations: [CREATE]}
  matchConditions:
    - {name: is-for-a-kubelet, expression: "object.spec.signerName == 'kubernetes.io/kube-apiserver-client-kubelet'"}
  validations:
    - expression: >-
        !({{ include "holdfast.roleHas" (list "params" "request.userInfo.username") }})
      message: a node behind an edge gets no client certificate; leave the kubelet's rotateCertificates off
      reason: Forbidden
---
{{ include "holdfast.policy" (list $ "holdfast-cloud-pods" "") }}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE]}
  matchConditions: [{{ include "holdfast.isHub" $ }}]
  variables:
    - {name: annotations, expression: "object.metadata.?annotations.orValue({})"}
    - {name: oldAnnotations, expression: "oldObject.metadata.?annotations.orValue({})"}
    # This is allowed on a node that has ceased to be an edge's too.
    - name: putsLimitsBack
      expression: >-
        'holdfast.io/toleration-seconds' in variables.oldAnnotations &&
        !('holdfast.io/toleration-seconds' in variables.annotations)
  validations:
    - expression: >-
        {{ include "holdfast.sameBut" (list "object.spec" "oldObject.spec" (list "tolerations")) }} &&
        {{ include "holdfast.sameBut" (list "object.metadata" "oldObject.metadata" (list "annotations" "generation" "managedFields")) }} &&
        {{ include "holdfast.sameBut" (list "variables.annotations" "variables.oldAnnotations" (list "holdfast.io/toleration-seconds")) }}
      message: the hub may change nothing of a pod but its tolerations
      reason: Forbidden
    {{- if include "holdfast.isOn" (list $ "autonomy") }}
    - expression: >-
        variables.putsLimitsBack || has(oldObject.spec.nodeName) && authorizer.group('').resource('users')
          .name('system:node:' + oldObject.spec.nodeName).check('impersonate').allowed()
      message: the hub may change only the pods of edges' nodes
      reason: Forbidden
    {{- else }}
    - expression: variables.putsLimitsBack
      message: the chart's autonomy.enabled is off, so the hub may only put limits back
      reason: Forbidden
    {{- end }}
---
{{ include "holdfast.policy" (list $ "holdfast-cloud-nominations" "") }}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/status], operations: [UPDATE]}
  matchConditions: [{{ include "holdfast.isHub" $ }}]
  variables:
    - {name: annotations, expression: "object.metadata.?annotations.orValue({})"}
    - {name: oldAnnotations, expression: "oldObject.metadata.?annotations.orValue({})"}
  validations:
    - expression: >-
        {{ include "holdfast.sameBut" (list "object.status" "oldObject.status" (list "nominatedNodeName")) }} &&
        {{ include "holdfast.sameBut" (list "object.metadata" "oldObject.metadata" (list "annotations" "managedFields")) }} &&
        {{ include "holdfast.sameBut" (list "variables.annotations" "variables.oldAnnotations" (list "holdfast.io/nominated-at")) }}
      message: the hub may change nothing of a pod's status but its nominated node
      reason: Forbidden
    - expression: >-
        oldObject.status.?conditions.orValue([]).exists(it, it.type == 'PodScheduled' && it.?message.orValue('').contains('holdfast-fences')) &&
        authorizer.group('').resource('users')
          .name('system:node:' + object.status.?nominatedNodeName.orValue('')).check('impersonate').allowed()
      message: the hub may nominate only an edge's node, for a pod that a fence has refused
      reason: Forbidden
---
# Others may use the hub's namespace too. In kube-system, a new Secret can be a token that joins any node.
{{ include "holdfast.policy" (list $ "holdfast-cloud-namespace" "") }}
  matchConstraints:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ .Release.Namespace | quote }}}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [secrets], operations: [CREATE]}
      - {apiGroups: [coordination.k8s.io], apiVersions: [v1], resources: [leases], operations: [CREATE, UPDATE, DELETE]}
  matchConditions: [{{ include "holdfast.isHub" $ }}]
  validations:
    - expression: >-
        request.resource.resource == 'leases' ? request.name.matches('^holdfast-(replica|rollout)-') :
        request.name == 'holdfast-ca' && dyn(object).type == 'kubernetes.io/tls'
      message: the hub may write only its CA and the Leases of its replicas and rollouts
      reason: Forbidden
{{- range $addon, $template := dict "dns" "holdfast.dns.daemonSet" "kube-proxy" "holdfast.kubeProxy.daemonSet" }}
---
{{ include "holdfast.policy" (list $ (print "holdfast-cloud-" $addon) "") }}
  matchConstraints:
    resourceRules:
      - {apiGroups: [apps], apiVersions: [v1], resources: [daemonsets], resourceNames: [holdfast-{{ $addon }}], operations: [CREATE, UPDATE]}
  matchConditions: [{{ include "holdfast.isHub" $ }}]
  validations:
    {{- $spec := (include $template $ | fromYaml).spec }}
    - expression: >-
        oldObject != null && object.spec == oldObject.spec ||
        object.spec.updateStrategy.type == 'OnDelete' &&
        object.spec.selector == {{ include "holdfast.literal" $spec.selector }} &&
        object.spec.template.metadata.labels == {{ include "holdfast.literal" $spec.template.metadata.labels }} &&
        object.spec.template.metadata.?annotations.orValue({}) ==
          (oldObject == null ? {} : oldObject.spec.template.metadata.?annotations.orValue({})) &&
        object.spec.template.spec == {{ include "holdfast.literal" $spec.template.spec }}
      message: the hub may write the DaemonSet holdfast-{{ $addon }} only as the chart has it
      reason: Forbidden
{{- end }}
