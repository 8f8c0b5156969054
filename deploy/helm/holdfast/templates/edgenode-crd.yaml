apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
{{ include "holdfast.metadata" (list $ "edgenodes.holdfast.io" "") }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: holdfast.io
  scope: Cluster
  names: {plural: edgenodes, singular: edgenode, kind: EdgeNode, listKind: EdgeNodeList}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Connected, type: date, jsonPath: .status.connectedAt}
        - {name: Disconnected, type: date, jsonPath: .status.disconnectedAt}
        - {name: Replica, type: string, jsonPath: .status.replica}
        - {name: Version, type: string, jsonPath: .status.agentVersion}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Link, type: string, jsonPath: .status.link}
        - {name: Last-Seen, type: string, jsonPath: .status.lastSeen}
        - {name: Offline-Ready, type: string, jsonPath: '.status.conditions[?(@.type=="OfflineReady")].status'}
      schema:
        openAPIV3Schema:
          description: A device that may connect to Holdfast. `holdfast-cloud token create` makes it, and deleting it revokes the device.
          type: object
          properties:
            spec:
              type: object
              properties:
                token:
                  description: The newest join token.
                  type: object
                  required: [sha256, expires]
                  properties:
                    sha256: {type: string}
                    expires: {type: string, format: date-time}
                    kubelet: {type: boolean, description: The device may act as the node of the same name.}
                    untainted: {type: boolean, description: The Node registers without the taint holdfast.io/edge.}
                nodeLabels:
                  description: What `holdfast-edge join` gives its Node, each as KEY=VALUE.
                  type: array
                  items: {type: string}
                key:
                  description: The key that has joined.
                  type: object
                  required: [sha256]
                  properties:
                    sha256: {type: string}
                    tokenSha256: {type: string, description: The token that it joined with.}
                    kubelet: {type: boolean, description: The device may act as the node of the same name.}
                    untainted: {type: boolean, description: The Node registers without the taint holdfast.io/edge.}
            status:
              type: object
              properties:
                connectedAt: {type: string, format: date-time}
                disconnectedAt: {type: string, format: date-time}
                link: {type: string, description: "Up or Down. Unknown if its replica died, and it has not come back."}
                lastSeen: {type: string, description: "When it was last known to be there, or `now`."}
                replica: {type: string, description: The cloud replica that it last connected to.}
                agentVersion: {type: string}
                connection: {type: string, description: Tells this connection from any other.}
                claimedAt:
                  description: When this connection was found alive beside a later one with the same key.
                  type: string
                  format: date-time
                conditions:
                  description: >-
                    Duplicate is True while a second device tries to connect with this edge's key. OfflineReady says
                    whether a node's pods would all start again after a reboot without its link. LowDiskSpace is True
                    while a disk that its pods need is 85% full or more.
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type: {type: string}
                      status: {type: string}
                      reason: {type: string}
                      message: {type: string}
                      lastUpdateTime: {type: string, format: date-time}
