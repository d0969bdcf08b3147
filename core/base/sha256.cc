#include "core/base/sha256.h"

#include <openssl/evp.h>

#include <array>

#include "absl/strings/escaping.h"
#include "core/base/give_way.h"

namespace reflexd {

Sha256::Sha256() : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  EVP_DigestInit_ex(context_.get(), EVP_sha256(), nullptr);
}

void Sha256::Update(absl::string_view data) {
  constexpr size_t kPieceBytes = 64 * 1024;
  for (size_t at = 0; at < data.size(); at += kPieceBytes) {
    GiveWay();
    const absl::string_view piece = data.substr(at, kPieceBytes);
    EVP_DigestUpdate(context_.get(), piece.data(), piece.size());
  }
}

std::string Sha256::FinishHex() {
  std::array<unsigned char, 32> digest{};
  EVP_DigestFinal_ex(context_.get(), digest.data(), nullptr);
  return absl::BytesToHexString(
      {reinterpret_cast<const char*>(digest.data()), digest.size()});
}

std::string Sha256Hex(absl::string_view data) {
  Sha256 hash;
  hash.Update(data);
  return hash.FinishHex();
}

}  // namespace reflexd
