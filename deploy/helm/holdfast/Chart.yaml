apiVersion: v2
name: holdfast
description: Keeps the Kubernetes API working on devices whose link to the cluster is slow, metered or gone
type: application
version: 0.3.0
appVersion: 0.3.0
