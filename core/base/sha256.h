#pragma once

#include <memory>
#include <string>

#include "absl/strings/string_view.h"

struct evp_md_ctx_st;

namespace reflexd {

// SHA-256 over data that arrives in pieces.
class Sha256 {
 public:
  Sha256();
  void Update(absl::string_view data);
  // The digest as 64 lower-case hex digits. Call it once.
  std::string FinishHex();

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

std::string Sha256Hex(absl::string_view data);

}  // namespace reflexd
