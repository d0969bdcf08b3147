#pragma once

#include "absl/base/internal/sysinfo.h"

namespace reflexd::client {

// Call it before making a channel. gRPC 1.51 takes a lock between connect() and
// reading errno. The first time that threads queue for any lock, Abseil looks
// for the processor's frequency in a file that most kernels lack, and the
// connection then fails with "No such file or directory". So it looks now.
inline void BeforeConnecting() { absl::base_internal::NominalCPUFrequency(); }

}  // namespace reflexd::client
