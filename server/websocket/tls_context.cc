#include "server/websocket/tls_context.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include <utility>

#include "core/base/status.h"
#include "server/access/pem.h"

namespace reflexd {
namespace {

bool UseCertificates(const Certificates& certificates, SSL_CTX* context) {
  const auto chain = ReadPemCertificates(certificates.chain);
  const OpenSslPtr<EVP_PKEY> key = ReadPemKey(certificates.key);
  bool ok = !chain.empty() && key != nullptr &&
            SSL_CTX_use_certificate(context, chain[0].get()) == 1 &&
            SSL_CTX_use_PrivateKey(context, key.get()) == 1;
  for (size_t i = 1; i < chain.size(); ++i)
    ok &= SSL_CTX_add1_chain_cert(context, chain[i].get()) == 1;
  if (certificates.client_authorities.empty()) return ok;
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT,
                     nullptr);
  for (const OpenSslPtr<X509>& authority :
       ReadPemCertificates(certificates.client_authorities)) {
    ok &= X509_STORE_add_cert(SSL_CTX_get_cert_store(context),
                              authority.get()) == 1;
  }
  return ok;
}

absl::StatusOr<std::shared_ptr<SSL_CTX>> ContextOf(
    const Certificates& certificates) {
  std::shared_ptr<SSL_CTX> context(SSL_CTX_new(TLS_server_method()),
                                   SSL_CTX_free);
  SSL_CTX* const tls = context.get();
  if (tls == nullptr || !UseCertificates(certificates, tls) ||
      SSL_CTX_set_min_proto_version(tls, TLS1_2_VERSION) != 1 ||
      SSL_CTX_set_cipher_list(tls, "ECDHE+AESGCM:ECDHE+CHACHA20") != 1) {
    const char* reason = ERR_reason_error_string(ERR_get_error());
    return Invalid("OpenSSL does not take the certificates: %s",
                   reason == nullptr ? "it gives no reason" : reason);
  }
  // Without resumption, every connection's certificate is checked.
  SSL_CTX_set_options(tls, SSL_OP_NO_RENEGOTIATION | SSL_OP_NO_TICKET);
  SSL_CTX_set_session_cache_mode(tls, SSL_SESS_CACHE_OFF);
  SSL_CTX_set_num_tickets(tls, 0);
  return context;
}

}  // namespace

absl::StatusOr<std::shared_ptr<SSL_CTX>> TlsContext::Latest() {
  if (certificates_ == nullptr) return nullptr;
  const MutexLock lock(mutex_);
  const uint64_t generation = certificates_->generation();
  if (std::exchange(generation_, generation) == generation) return latest_;
  latest_ = ContextOf(*certificates_->value());
  if (!latest_.ok()) {
    Log(LogLevel::kError, "reload_failed",
        {{"what", "certificates"}, {"error", latest_.status().message()}});
  }
  return latest_;
}

}  // namespace reflexd
