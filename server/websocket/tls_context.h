#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "core/base/mutex.h"
#include "server/access/certificates.h"
#include "server/access/reloaded.h"

struct ssl_ctx_st;

namespace reflexd {

// OpenSSL's settings for new connections, kept up with the files. Thread-safe.
class TlsContext {
 public:
  // `certificates` must outlive this. It is null on a server without TLS.
  explicit TlsContext(const Reloaded<Certificates>* certificates)
      : certificates_(certificates) {}

  // Null only on a server without TLS.
  absl::StatusOr<std::shared_ptr<ssl_ctx_st>> Latest();

 private:
  const Reloaded<Certificates>* const certificates_;
  Mutex mutex_;
  uint64_t generation_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::StatusOr<std::shared_ptr<ssl_ctx_st>> latest_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace reflexd
