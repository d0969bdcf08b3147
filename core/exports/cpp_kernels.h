#pragma once

#include <string>

#include "absl/strings/string_view.h"

namespace reflexd::exports {

// The source of the functions that `code` calls, and of those that they do.
std::string KernelsFor(absl::string_view code);

}  // namespace reflexd::exports
