#include "server/access/certificates.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>

#include <memory>

#include "absl/cleanup/cleanup.h"
#include "core/base/status.h"

namespace reflexd {
namespace {

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

Owned<BIO> ReaderOf(const std::string& text) {
  return {BIO_new_mem_buf(text.data(), static_cast<int>(text.size())),
          BIO_free_all};
}

// Otherwise OpenSSL would ask on the terminal.
int NoPassword(char* /*buffer*/, int /*size*/, int /*writing*/,
               void* /*data*/) {
  return -1;
}

// The first certificate, if all that the text holds are whole.
Owned<X509> FirstCertificate(const std::string& text) {
  ERR_clear_error();
  const Owned<BIO> reader = ReaderOf(text);
  const auto next = [&] {
    return Owned<X509>(
        PEM_read_bio_X509(reader.get(), nullptr, NoPassword, nullptr),
        X509_free);
  };
  Owned<X509> first = next();
  while (first != nullptr && next() != nullptr) {
  }
  if (ERR_GET_REASON(ERR_peek_last_error()) != PEM_R_NO_START_LINE)
    first.reset();
  return first;
}

}  // namespace

absl::Status Certificates::Check() const {
  const absl::Cleanup forget_errors = ERR_clear_error;
  const Owned<X509> certificate = FirstCertificate(chain);
  if (certificate == nullptr)
    return Invalid("--tls-cert must hold whole certificates, in PEM");
  const Owned<EVP_PKEY> private_key(
      PEM_read_bio_PrivateKey(ReaderOf(key).get(), nullptr, NoPassword,
                              nullptr),
      EVP_PKEY_free);
  if (private_key == nullptr)
    return Invalid(
        "--tls-key must hold a private key in PEM, with no password");
  if (X509_check_private_key(certificate.get(), private_key.get()) != 1) {
    return Invalid(
        "--tls-key is not the key of the first certificate in --tls-cert");
  }
  const Owned<SSL_CTX> trial(SSL_CTX_new(TLS_server_method()), SSL_CTX_free);
  if (SSL_CTX_use_certificate(trial.get(), certificate.get()) != 1) {
    return Invalid(
        "OpenSSL finds --tls-cert too weak; use P-256, or RSA of 2048 bits");
  }
  if (!client_authorities.empty() &&
      FirstCertificate(client_authorities) == nullptr) {
    return Invalid("--tls-client-ca must hold whole certificates, in PEM");
  }
  return absl::OkStatus();
}

}  // namespace reflexd
