#pragma once

#include <string>

#include "absl/strings/string_view.h"

namespace reflexd {

// Each may do all that those before it may.
enum class Role { kAnyone, kRobot, kOperator };

struct Caller {
  // Its token's, which also names its space of session ids. Empty on a server
  // without tokens.
  std::string name;
  Role role = Role::kAnyone;
};

// A method that is not listed needs an operator.
Role RoleToCall(absl::string_view service, absl::string_view method);

}  // namespace reflexd
