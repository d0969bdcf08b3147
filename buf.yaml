version: v2
modules:
  - path: proto
lint:
  use:
    - STANDARD
  # Other projects' protocols, whose names are not ours to choose.
  ignore:
    - proto/google
    - proto/grpc
    - proto/inference
  ignore_only:
    # The services are named Inference, Models and Training.
    SERVICE_SUFFIX:
      - proto/reflex/v1
    # StreamSteps carries EvaluateStep's messages. Calls that return a
    # Normalization, a Dataset or a Job return it bare.
    RPC_REQUEST_STANDARD_NAME:
      - proto/reflex/v1/inference.proto
    RPC_RESPONSE_STANDARD_NAME:
      - proto/reflex/v1/inference.proto
      - proto/reflex/v1/models.proto
      - proto/reflex/v1/training.proto
    RPC_REQUEST_RESPONSE_UNIQUE:
      - proto/reflex/v1/inference.proto
      - proto/reflex/v1/models.proto
      - proto/reflex/v1/training.proto
    # Stored records are no API; the store's schema has their version.
    PACKAGE_VERSION_SUFFIX:
      - proto/reflex/stored
