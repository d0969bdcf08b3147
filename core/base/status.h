#pragma once

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"

#define RETURN_IF_ERROR(expression)                                     \
  do {                                                                  \
    if (absl::Status macro_status = (expression); !macro_status.ok()) { \
      return macro_status;                                              \
    }                                                                   \
  } while (false)

#define ASSIGN_OR_RETURN(target, expression)                          \
  REFLEXD_ASSIGN_OR_RETURN(REFLEXD_CONCAT(result_, __LINE__), target, \
                           expression)

#define REFLEXD_ASSIGN_OR_RETURN(result, target, expression) \
  auto result = (expression);                                \
  if (!result.ok()) return std::move(result).status();       \
  target = *std::move(result)
#define REFLEXD_CONCAT(a, b) REFLEXD_CONCAT_EXPANDED(a, b)
#define REFLEXD_CONCAT_EXPANDED(a, b) a##b

namespace reflexd {

// INVALID_ARGUMENT with a printf-style message.
template <typename... Args>
absl::Status Invalid(const absl::FormatSpec<Args...>& format,
                     const Args&... args) {
  return absl::InvalidArgumentError(absl::StrFormat(format, args...));
}

// Puts "context: " in front of an error's message. OK passes through.
inline absl::Status Within(absl::string_view context,
                           const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), absl::StrFormat("%s: %s", context, status.message())};
}

template <typename T>
absl::StatusOr<T> Within(absl::string_view context, absl::StatusOr<T> result) {
  if (result.ok()) return result;
  return Within(context, result.status());
}

}  // namespace reflexd
