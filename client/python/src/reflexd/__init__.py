"""The client for Reflexd, a gRPC server for robot policies."""

from reflexd import v1

__all__ = ["v1"]
