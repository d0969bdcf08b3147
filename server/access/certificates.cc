#include "server/access/certificates.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include "absl/cleanup/cleanup.h"
#include "core/base/status.h"
#include "server/access/pem.h"

namespace reflexd {

absl::Status Certificates::Check() const {
  const absl::Cleanup forget_errors = ERR_clear_error;
  const auto certificates = ReadPemCertificates(chain);
  if (certificates.empty())
    return Invalid("--tls-cert must hold whole certificates, in PEM");
  const OpenSslPtr<EVP_PKEY> private_key = ReadPemKey(key);
  if (private_key == nullptr)
    return Invalid(
        "--tls-key must hold a private key in PEM, with no password");
  if (X509_check_private_key(certificates[0].get(), private_key.get()) != 1) {
    return Invalid(
        "--tls-key is not the key of the first certificate in --tls-cert");
  }
  const OpenSslPtr<SSL_CTX> trial(SSL_CTX_new(TLS_server_method()),
                                  SSL_CTX_free);
  if (SSL_CTX_use_certificate(trial.get(), certificates[0].get()) != 1) {
    return Invalid(
        "OpenSSL finds --tls-cert too weak; use P-256, or RSA of 2048 bits");
  }
  if (!client_authorities.empty() &&
      ReadPemCertificates(client_authorities).empty()) {
    return Invalid("--tls-client-ca must hold whole certificates, in PEM");
  }
  return absl::OkStatus();
}

}  // namespace reflexd
