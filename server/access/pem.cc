#include "server/access/pem.h"

#include <openssl/err.h>
#include <openssl/pem.h>

#include "absl/cleanup/cleanup.h"

namespace reflexd {
namespace {

OpenSslPtr<BIO> ReaderOf(const std::string& text) {
  return {BIO_new_mem_buf(text.data(), static_cast<int>(text.size())),
          BIO_free_all};
}

// Otherwise OpenSSL would ask on the terminal.
int NoPassword(char* /*buffer*/, int /*size*/, int /*writing*/,
               void* /*data*/) {
  return -1;
}

}  // namespace

std::vector<OpenSslPtr<X509>> ReadPemCertificates(const std::string& text) {
  const absl::Cleanup forget_errors = ERR_clear_error;
  const OpenSslPtr<BIO> reader = ReaderOf(text);
  std::vector<OpenSslPtr<X509>> all;
  while (X509* next =
             PEM_read_bio_X509(reader.get(), nullptr, NoPassword, nullptr))
    all.emplace_back(next, X509_free);
  if (ERR_GET_REASON(ERR_peek_last_error()) != PEM_R_NO_START_LINE) all.clear();
  return all;
}

OpenSslPtr<EVP_PKEY> ReadPemKey(const std::string& text) {
  const absl::Cleanup forget_errors = ERR_clear_error;
  return {PEM_read_bio_PrivateKey(ReaderOf(text).get(), nullptr, NoPassword,
                                  nullptr),
          EVP_PKEY_free};
}

}  // namespace reflexd
