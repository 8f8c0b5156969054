apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
{{ include "holdfast.metadata" (list $ "fleettokens.holdfast.io" "") }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: holdfast.io
  scope: Cluster
  names: {plural: fleettokens, singular: fleettoken, kind: FleetToken, listKind: FleetTokenList}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Prefix, type: string, jsonPath: .spec.prefix}
        - {name: Uses, type: integer, jsonPath: .spec.uses}
        - {name: Expires, type: string, jsonPath: .spec.token.expires}
      schema:
        openAPIV3Schema:
          description: One join token for many devices. `holdfast-cloud token create --prefix` makes it.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [token, prefix, uses]
              # Replicas add names at the same time, and this is what keeps the count.
              x-kubernetes-validations:
                - rule: "!has(self.admitted) || size(self.admitted) <= self.uses"
                  message: it has admitted as many names as it may
              properties:
                token:
                  type: object
                  required: [sha256, expires]
                  properties:
                    sha256: {type: string}
                    expires: {type: string, format: date-time}
                    kubelet: {type: boolean, description: Each device may act as the node of its name.}
                    untainted: {type: boolean, description: The Node registers without the taint holdfast.io/edge.}
                nodeLabels: {type: array, items: {type: string}}
                prefix: {type: string, minLength: 1}
                uses: {type: integer, minimum: 0, maximum: 5000}
                admitted:
                  description: The names that it has admitted, each with the start of its key's hash.
                  type: object
                  x-kubernetes-map-type: atomic
                  additionalProperties:
                    type: object
                    properties:
                      key: {type: string}
