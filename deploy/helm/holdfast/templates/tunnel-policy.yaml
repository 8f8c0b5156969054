{{- if (.Values.tunnel).enabled }}
# The apiserver does not tell the tunnel which node an upgraded nodes/proxy request is for, so the tunnel goes by the pod
# in its path. That pod may be on any edge, so the caller needs the right to all nodes.
{{ include "holdfast.policy" (list $ "holdfast-tunnel" "") }}
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CONNECT], resources: [nodes/proxy]}
  matchConditions:
    # The apiserver tidies the path only later, so any segment may turn out to be the first.
    - name: may-be-a-stream
      expression: has(object.path) && object.path.matches('(^|/)(exec|attach|portForward)/')
  validations:
    - expression: >-
        ['get', 'create'].exists(verb, authorizer.group('').resource('nodes').subresource('proxy').check(verb).allowed())
      reason: Forbidden
      message: >-
        exec, attach and port-forward through nodes/proxy need that right for all nodes;
        use pods/exec, pods/attach or pods/portforward
{{- end }}
