apiVersion: v2
name: reflexd
description: A gRPC server for robot policies
type: application
version: 0.2.0
appVersion: 0.2.0
# For gRPC probes.
kubeVersion: ">=1.27.0-0"
