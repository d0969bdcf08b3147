#include "server/access/roles.h"

#include "absl/strings/match.h"

namespace reflexd {

Role RoleToCall(absl::string_view service, absl::string_view method) {
  if (service == "grpc.health.v1.Health") return Role::kAnyone;
  const bool infers = service == "reflex.v1.Inference" ||
                      (service == "inference.GRPCInferenceService" &&
                       !absl::StartsWith(method, "RepositoryModel"));
  return infers || absl::StartsWith(service, "grpc.reflection.")
             ? Role::kRobot
             : Role::kOperator;
}

}  // namespace reflexd
