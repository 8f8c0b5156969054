apiVersion: v1
kind: ServiceAccount
{{ include "holdfast.metadata" (list $ "holdfast-cloud" .Release.Namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "holdfast.metadata" (list $ "holdfast-cloud" .Release.Namespace) }}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [holdfast-ca], verbs: [get]}
  # RBAC cannot limit a create to one name.
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [services], resourceNames: [holdfast-cloud, holdfast-tunnel], verbs: [get]}
  # Replicas know each other by these.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, patch, delete]}
---
{{ include "holdfast.binding" (list $ .Release.Namespace) }}
---
# Events about cluster-scoped objects live in the default namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "holdfast.metadata" (list $ "holdfast-cloud-events" "default") }}
rules:
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "holdfast.metadata" (list $ "holdfast-cloud-events" "default") }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: holdfast-cloud-events}
subjects:
  - {kind: ServiceAccount, name: holdfast-cloud, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "holdfast.metadata" (list $ "holdfast-cloud" "") }}
rules:
  - {apiGroups: [holdfast.io], resources: [edgenodes], verbs: [get, list, watch, create, patch]}
  - {apiGroups: [holdfast.io], resources: [edgenodes/status], verbs: [patch]}
  - {apiGroups: [holdfast.io], resources: [fleettokens], verbs: [get, list, create, patch, delete]}
  # To keep a fleet off the names of other nodes, and for the address of a NodePort.
  - {apiGroups: [""], resources: [nodes], verbs: [get, list]}
  - {apiGroups: [""], resources: [groups], resourceNames: ["holdfast:edges"], verbs: [impersonate]}
  # To keep discovery current.
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [list, watch]}
  - {apiGroups: [apiregistration.k8s.io], resources: [apiservices], verbs: [list, watch]}
  {{- if .Values.kubelet.enabled }}
  - {apiGroups: [""], resources: [groups], resourceNames: ["system:nodes"], verbs: [impersonate]}
  {{- $users := list }}
  {{- range .Values.kubelet.nodeNames }}{{ $users = append $users (print "system:node:" .) }}{{ end }}
  - {apiGroups: [""], resources: [users], resourceNames: {{ toJson $users }}, verbs: [impersonate]}
  # What a kubelet, kube-proxy and CoreDNS read.
  - apiGroups: [""]
    resources:
      [configmaps, endpoints, namespaces, nodes, persistentvolumeclaims, persistentvolumes, pods, serviceaccounts, services]
    verbs: [list, watch]
  - {apiGroups: [certificates.k8s.io], resources: [clustertrustbundles, podcertificaterequests], verbs: [list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  - {apiGroups: [networking.k8s.io], resources: [servicecidrs], verbs: [list, watch]}
  - {apiGroups: [node.k8s.io], resources: [runtimeclasses], verbs: [list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims, resourceslices], verbs: [list, watch]}
  - {apiGroups: [storage.k8s.io], resources: [csidrivers, csinodes, volumeattachments], verbs: [list, watch]}
  {{- end }}
  {{- if (.Values.tunnel).enabled }}
  - {apiGroups: [""], resources: [pods], verbs: [get]}
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  {{- end }}
  {{- if .Values.autonomy.enabled }}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, patch]}
  {{- end }}
  # For informers. These have no resourceNames, since an informer follows all objects of a namespace.
  {{- range concat (.Values.edgeAccess.rules | default list) (.Values.cloudAccess.rules | default list) }}
  {{- $resources := list }}
  {{- range .resources }}{{ if not (contains "/" .) }}{{ $resources = append $resources . }}{{ end }}{{ end }}
  {{- if and $resources (or (has "get" .verbs) (has "list" .verbs) (has "watch" .verbs) (has "*" .verbs)) }}
  - {apiGroups: {{ toJson .apiGroups }}, resources: {{ toJson $resources }}, verbs: [list, watch]}
  {{- end }}
  {{- end }}
---
{{ include "holdfast.binding" (list $ "") }}
