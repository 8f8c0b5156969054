# Made from cloud/src/identity by `HOLDFAST_GENERATE=1 cargo test --lib crds`. Do not edit it.
group: holdfast.io
names:
  kind: EdgeNode
  plural: edgenodes
  singular: edgenode
scope: Cluster
versions:
- additionalPrinterColumns:
  - jsonPath: .status.connectedAt
    name: Connected
    type: date
  - jsonPath: .status.disconnectedAt
    name: Disconnected
    type: date
  - jsonPath: .status.replica
    name: Replica
    type: string
  - jsonPath: .status.agentVersion
    name: Version
    type: string
  - jsonPath: .metadata.creationTimestamp
    name: Age
    type: date
  - jsonPath: .status.link
    name: Link
    type: string
  - jsonPath: .status.lastSeen
    name: Last-Seen
    type: string
  - jsonPath: .status.conditions[?(@.type=="OfflineReady")].status
    name: Offline-Ready
    type: string
  - jsonPath: .status.pods.health
    name: Pods
    type: string
  - jsonPath: .status.outbox.waiting
    name: Outbox
    type: integer
  - jsonPath: .status.traffic.bytes
    name: Month-Bytes
    type: integer
  - jsonPath: .spec.site
    name: Site
    priority: 1
    type: string
  - jsonPath: .status.upgrade.state
    name: Upgrade
    priority: 1
    type: string
  - jsonPath: .status.sealed
    name: Sealed
    priority: 1
    type: boolean
  name: v1alpha1
  schema:
    openAPIV3Schema:
      description: >-
        A device that may connect to Holdfast. `holdfast-cloud token create` makes it,
        and deleting it revokes the device.
      properties:
        spec:
          default: {}
          description: Who may join under this name, and who has.
          properties:
            key:
              description: The key that has joined.
              properties:
                kubelet:
                  description: The device may act as the node of the same name.
                  type: boolean
                replace:
                  description: Set it to have the device replace its key. The hub removes it when that is done.
                  type: boolean
                sha256:
                  type: string
                tokenSha256:
                  description: The hash of the token that it joined with.
                  type: string
                untainted:
                  description: The Node registers without the taint holdfast.io/edge.
                  type: boolean
              required:
              - sha256
              type: object
            nodeLabels:
              description: What `holdfast-edge join` gives its Node, each as KEY=VALUE.
              items:
                type: string
              type: array
            recovery:
              description: >-
                What lets a sealed device get its data key back if its TPM fails. The hub
                writes it.
              properties:
                approvedRequest:
                  description: >-
                    To give the data key to the device that asks, set it to the time that the
                    condition RecoveryRequested names.
                  format: date-time
                  type: string
                encryptedDataKey:
                  description: The data key, in base64. Only the recovery key decrypts it.
                  type: string
                keySha256:
                  description: The hash of the recovery key, which is on the device's disk.
                  type: string
              type: object
            site:
              description: >-
                Nodes of one site are shown each other's endpoints. Without it, the site has
                this node's name.
              maxLength: 253
              minLength: 1
              type: string
            token:
              description: The newest join token.
              properties:
                ca:
                  description: The number of the CA that it was made with. Without it, that is the first.
                  format: int32
                  type: integer
                expires:
                  format: date-time
                  type: string
                kubelet:
                  description: The device may act as the node of the same name.
                  type: boolean
                sha256:
                  type: string
                untainted:
                  description: The Node registers without the taint holdfast.io/edge.
                  type: boolean
              required:
              - expires
              - sha256
              type: object
            updateWindow:
              description: >-
                The time of each day in which pods and the agent are swapped for new versions.
                Without it, that is any time.
              properties:
                end:
                  description: As HH:MM. Unless it is after the start, it is on the next day.
                  pattern: ^([01][0-9]|2[0-3]):[0-5][0-9]$
                  type: string
                start:
                  description: As HH:MM.
                  pattern: ^([01][0-9]|2[0-3]):[0-5][0-9]$
                  type: string
                timeZone:
                  description: A name from the IANA time zone database, such as Europe/Berlin.
                  maxLength: 64
                  type: string
              required:
              - end
              - start
              - timeZone
              type: object
            upgrade:
              description: The version of Holdfast that the device is to run.
              properties:
                attempt:
                  description: Change it to have a device try again after it has rolled back.
                  format: int32
                  maximum: 1000000.0
                  minimum: 0.0
                  type: integer
                version:
                  description: That of a release in the hub's repository, such as 0.3.1.
                  maxLength: 64
                  pattern: ^(0|[1-9][0-9]*)(\.(0|[1-9][0-9]*)){2}(-[0-9A-Za-z.-]+)?$
                  type: string
              required:
              - version
              type: object
          type: object
        status:
          description: The latest connection.
          properties:
            agentVersion:
              type: string
            ca:
              description: >-
                The number of the CA that the device has on its disk. An agent of 0.2 does not
                say.
              format: int32
              type: integer
            claimedAt:
              description: When this connection was found alive beside a later one with the same key.
              format: date-time
              type: string
            conditions:
              description: |-
                Duplicate is True while a second device tries to connect with this edge's key. OfflineReady says whether a node's
                pods would all start again after a reboot without its link. LowDiskSpace is True while a disk that its pods need
                is 85% full or more. RecoveryRequested is True once a device with this edge's disk has asked for its data key.
              items:
                properties:
                  lastUpdateTime:
                    description: When it was written.
                    format: date-time
                    type: string
                  message:
                    type: string
                  reason:
                    type: string
                  status:
                    type: string
                  type:
                    type: string
                required:
                - status
                - type
                type: object
              type: array
              x-kubernetes-list-map-keys:
              - type
              x-kubernetes-list-type: map
            connectedAt:
              description: When it began.
              format: date-time
              type: string
            connection:
              description: Tells this connection from any other.
              type: string
            disconnectedAt:
              description: When the last connection ended.
              format: date-time
              type: string
            lastSeen:
              description: When it was last known to be there, or `now`.
              type: string
            link:
              description: Up or Down. Unknown if its replica died, and it has not come back.
              type: string
            outbox:
              description: What waits on the device, as it last said.
              properties:
                events:
                  format: int64
                  type: integer
                messages:
                  format: int64
                  type: integer
                setAside:
                  description: Messages that a Service has refused, and that `holdfast-edge outbox` lists.
                  format: int64
                  type: integer
                statuses:
                  format: int64
                  type: integer
                waiting:
                  description: Messages, statuses and Events together.
                  format: int64
                  type: integer
              type: object
            pods:
              description: The node's pods as its kubelet sees them.
              properties:
                health:
                  description: Healthy or Unhealthy.
                  type: string
                message:
                  description: Which, and why.
                  type: string
                unhealthy:
                  description: How many crash, are not ready, or have failed with none in their place.
                  format: uint32
                  minimum: 0.0
                  type: integer
              type: object
            replica:
              description: The cloud replica that it last connected to.
              type: string
            rollouts:
              description: The node's pods that are being updated, as it last said.
              items:
                description: The update of one pod.
                properties:
                  message:
                    type: string
                  pod:
                    description: The name of the old pod, which the cluster may no longer have.
                    type: string
                  reason:
                    description: What it waits for.
                    type: string
                  state:
                    description: Downloading, Waiting, Swapping or FallenBack.
                    type: string
                  workload:
                    description: As KIND/NAMESPACE/NAME.
                    type: string
                type: object
              type: array
            sealed:
              description: >-
                Whether the device has its data encrypted with a key that its TPM has sealed,
                as it says.
              type: boolean
            traffic:
              description: The bytes on its link in this month.
              properties:
                byCause:
                  additionalProperties:
                    format: int64
                    type: integer
                  type: object
                bytes:
                  description: Of IP packets, in both directions.
                  format: int64
                  type: integer
                lastUpdateTime:
                  description: When it was written.
                  format: date-time
                  type: string
                month:
                  description: In UTC, as 2027-01.
                  type: string
              type: object
            upgrade:
              description: How far the device is with the version in the spec.
              properties:
                attempt:
                  format: int32
                  type: integer
                message:
                  type: string
                rolledBack:
                  description: >-
                    The last version that it has rolled back from. That stays stopped for all
                    devices until this one tries it again.
                  properties:
                    attempt:
                      description: Change it to have a device try again after it has rolled back.
                      format: int32
                      maximum: 1000000.0
                      minimum: 0.0
                      type: integer
                    version:
                      description: That of a release in the hub's repository, such as 0.3.1.
                      maxLength: 64
                      pattern: ^(0|[1-9][0-9]*)(\.(0|[1-9][0-9]*)){2}(-[0-9A-Za-z.-]+)?$
                      type: string
                  required:
                  - version
                  type: object
                since:
                  description: When it has come to that state.
                  format: date-time
                  type: string
                state:
                  description: >-
                    Waiting, Downloading, OnTrial, Upgraded, Current, RolledBack, Postponed,
                    Refused or Unsupported.
                  type: string
                version:
                  type: string
              type: object
          type: object
      title: EdgeNode
      type: object
  served: true
  storage: true
  subresources:
    status: {}
