#pragma once

// A connection to a Reflexd server. session.h steps robots over it, and
// models.h changes what it serves. These headers are C++17.

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"

namespace google::protobuf {
class Descriptor;
class Message;
}  // namespace google::protobuf

namespace reflexd::client {

class Transport;

// Text that is left empty is taken from the environment variable beside it.
// Files are read again when the client reconnects, so they can be rotated.
struct ClientOptions {
  // HOST:PORT or unix:PATH. REFLEXD_SERVER, and otherwise 127.0.0.1:50051.
  std::string server;

  // The first that is given counts, and these two before their variables.
  std::string token_file;  // REFLEXD_TOKEN_FILE
  std::string token;       // REFLEXD_TOKEN

  // TLS with the system's roots. Any of the PEM files below also turns it on.
  // A Unix socket is always plaintext.
  bool tls = false;
  std::string tls_ca;    // REFLEXD_CLIENT_TLS_CA
  std::string tls_cert;  // REFLEXD_CLIENT_TLS_CERT
  std::string tls_key;   // REFLEXD_CLIENT_TLS_KEY

  // With zero, Connect does not contact the server, which may start later.
  std::chrono::nanoseconds connect_timeout = std::chrono::seconds(5);
  bool use_environment = true;

  // On unix:PATH, steps go through shared memory if the server offers it, and
  // a step polls for `spin` before it sleeps.
  bool shared_memory = true;
  std::chrono::nanoseconds spin = std::chrono::microseconds(500);
  // Over TCP, a step whose reply is overdue goes again on a spare connection.
  bool resend = true;
};

// What the samples 0 and 255 of a frame become, such as {0, 1}.
struct PixelRange {
  float black = 0;
  float white = 255;
};

// Pictures that the server decodes into the port's layout.
struct Frames {
  // The contents of a JPEG or PNG file for each row, or for each frame of each.
  std::vector<absl::Span<const uint8_t>> files;
  bool bgr = false;                 // The port takes blue first.
  std::optional<PixelRange> range;  // Needed unless the port is uint8.
};

// The rows of one input port, borrowed for a call.
struct Input {
  std::string name;  // May be empty if the model has one input.
  absl::Span<const float> values;
  absl::Span<const uint8_t> bytes;  // Instead of `values`, for pixels.
  std::vector<int64_t> shape;       // Needed only for sequences: [T, B, ...].
  // Instead of `values`. Then `shape` ends before a frame's own axes.
  Frames frames;
};

struct Output {
  std::string name;
  std::vector<int64_t> shape;
  std::vector<float> values;
};

struct CallOptions {
  // The wait for each message, not for the whole call.
  std::chrono::nanoseconds timeout = std::chrono::minutes(10);
  // After UNAVAILABLE, makes the call up to five more times over about three
  // seconds. Safe for a read, and for a change that has a request id.
  bool resend = false;
  // What a proxy chooses the replica by: see VectorSession::routing_key.
  std::string routing_key;
};

// The messages of one call. For one thread.
class Call {
 public:
  virtual ~Call() = default;

  // False once the call has ended.
  virtual bool Write(const google::protobuf::Message& request) = 0;
  // False after the last reply. The first Read ends the requests, unless both
  // they and the replies are streams.
  virtual bool Read(google::protobuf::Message& reply) = 0;
};

// Thread-safe and cheap to copy. Copies and their sessions share a connection,
// which is replaced when it fails. A loopback address ignores proxy variables.
class Client {
 public:
  // Writes a call's requests and reads its replies. An error cancels the call.
  using Conversation = std::function<absl::Status(Call&)>;

  // UNAVAILABLE at once if the connection is refused or TLS does not match, and
  // after `connect_timeout` if nothing answers. The token is checked by the
  // first call.
  static absl::StatusOr<Client> Connect(const ClientOptions& options = {});

  const std::string& server() const;

  // Runs a model from its initial state. Version 0 is the active one.
  absl::StatusOr<std::vector<Output>> Evaluate(
      const std::string& model, const std::vector<Input>& inputs,
      uint64_t version = 0, const CallOptions& options = {}) const;

  // These reach every method of Inference, Models and Training, which is chosen
  // by the types of its messages. Those are in <reflex/v1/*.pb.h>.
  template <typename Reply, typename Request>
  absl::StatusOr<Reply> Unary(const Request& request,
                              const CallOptions& options = {}) const {
    Reply reply;
    absl::Status status = Converse(
        *request.GetDescriptor(), *Reply::descriptor(),
        [&](Call& call) {
          call.Write(request);
          call.Read(reply);
          return absl::OkStatus();
        },
        options);
    if (!status.ok()) return status;
    return reply;
  }

  // To resend, `talk` runs again. Replies that it leaves unread are dropped.
  template <typename Request, typename Reply>
  absl::Status Stream(const Conversation& talk,
                      const CallOptions& options = {}) const {
    return Converse(*Request::descriptor(), *Reply::descriptor(), talk,
                    options);
  }

 private:
  friend class VectorSession;

  explicit Client(std::shared_ptr<Transport> transport);
  absl::Status Converse(const google::protobuf::Descriptor& request,
                        const google::protobuf::Descriptor& reply,
                        const Conversation& talk,
                        const CallOptions& options) const;

  std::shared_ptr<Transport> transport_;
};

}  // namespace reflexd::client
