// The real handlers and models, without a socket.

#include <future>
#include <mutex>

#include "absl/strings/str_split.h"
#include "core/formats/json.h"
#include "reflex/v1/inference.pb.h"
#include "server/open_inference/service.h"
#include "server/openpi/conversation.h"
#include "server/services/health_service.h"
#include "server/services/services.h"
#include "server/sessions/dispatcher.h"
#include "server/transport/library_logs.h"
#include "server/transport/message_guard.h"
#include "server/transport/router.h"
#include "tests/fuzz/shared_memory_rig.h"
#include "tests/fuzz/targets.h"

namespace reflexd::fuzz {
namespace {

constexpr const char* kMethods[] = {
    "/reflex.v1.Inference/StreamSteps", "/reflex.v1.Inference/Evaluate",
    "/reflex.v1.Inference/CloseSessions",
    "/inference.GRPCInferenceService/ModelStreamInfer"};

constexpr std::pair<const char*, const char*> kModels[] = {
    {"gru", R"({"inputs": [{"name": "x", "shape": [2]}], "seed": 1, "layers": [
        {"type": "gru", "hidden": 3}]})"},
    {"guarded",
     R"({"inputs": [{"name": "x", "shape": [2]}], "seed": 1, "layers": [
        {"type": "standardize"}, {"type": "gru", "hidden": 2}], "metadata": {
        "reflexd.elements.x": ["a", "b"], "reflexd.elements.output": ["b", "a"]}})"},
    {"two",
     R"({"inputs": [{"name": "x", "shape": [2]}, {"name": "ids", "shape": [1]}],
        "seed": 1, "layers": [
        {"type": "embedding_lookup", "inputs": ["ids"], "vocabulary": 5, "dim": 2},
        {"type": "reshape", "name": "e", "shape": [2]},
        {"type": "add", "inputs": ["e", "x"]}]})"}};

// Keeps the one answer to a request.
class OneExchange final : public RpcCall {
 public:
  // Returns whether it was a success.
  bool Run(Route& route, absl::string_view bytes) {
    handler_ = route.make_handler();
    Message& request = handler_->request();
    if (!CheckElementCount(*request.GetDescriptor(), bytes).ok() ||
        !request.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
      return false;
    }
    std::future<bool> answer = answered_->get_future();
    handler_->OnRequest(*this);
    return answer.get();
  }

  std::string reply;

 private:
  void Read() override { Require(false, "each request is answered"); }
  void Reply(const Message& response, absl::StatusCode outcome) override {
    reply = response.SerializeAsString();
    Require(std::unique_ptr<Message>(response.New())->ParseFromString(reply),
            "a client can parse the reply");
    std::shared_ptr(answered_)->set_value(outcome == absl::StatusCode::kOk);
  }
  void Finish(absl::Status status, const Message* /*detail*/) override {
    Require(!absl::IsInternal(status), "a refusal names its cause");
    std::shared_ptr(answered_)->set_value(false);
  }
  absl::Status ReserveReply(size_t /*bytes*/) override {
    return absl::OkStatus();
  }
  absl::Status ReservePixels(size_t /*samples*/,
                             size_t /*held_bytes*/) override {
    return absl::OkStatus();
  }
  void RunOffLoop(std::function<void()> task) override { task(); }
  void AfterReading(std::function<void()> task) override { task(); }
  const Caller& caller() const override { return caller_; }
  Author author() const override { return {}; }
  absl::string_view Header(const char* /*name*/) const override { return ""; }
  uint64_t channel() const override { return 1; }
  TimePoint arrived() const override { return Clock().Now(); }
  TimePoint deadline() const override { return kNever; }
  bool cancelled() const override { return false; }
  size_t exchange_bytes() const override { return 0; }

  Caller caller_{.role = Role::kRobot};
  std::unique_ptr<Handler> handler_;
  std::shared_ptr<std::promise<bool>> answered_ =
      std::make_shared<std::promise<bool>>();
};

class Served {
 public:
  // The one instance, with no sessions.
  static Served& Fresh() {
    static auto* const kServed = new Served;
    for (const ModelSnapshot& snapshot : kServed->snapshots_) {
      kServed->dispatcher_.Remove(snapshot.name);
      kServed->dispatcher_.Publish(snapshot);
    }
    return *kServed;
  }

  Dispatcher& dispatcher() { return dispatcher_; }
  Router& router() { return router_; }
  Route& route(size_t method) { return *router_.Find(kMethods[method]); }

 private:
  Served() {
    // Protobuf would otherwise report each malformed message.
    static std::once_flag captured;
    std::call_once(captured, CaptureLibraryLogs);
    for (const auto& [name, description] : kModels) {
      const auto checkpoint = ReadJson(description);
      Require(checkpoint.ok(), checkpoint.status().ToString().c_str());
      ModelSnapshot& snapshot =
          snapshots_.emplace_back(ModelSnapshot{.name = name});
      if (snapshot.name == "guarded") {
        snapshot.guard_settings =
            *GuardSettings::Parse({"-0.5", "0.5/1", "0.125", "2"}, "", "");
      }
      for (const uint64_t number : {1, 2}) {
        snapshot.active = snapshot.versions[number] =
            *Version::Load(checkpoint->graph, *devices_, {});
        snapshot.active->set_number(number);
      }
    }
    AddInferenceService(router_, dispatcher_);
    AddOpenInferenceService(router_, dispatcher_, health_, {});
  }

  const Clock clock_;
  std::unique_ptr<Devices> devices_ = *Devices::Open(DeviceChoice::kCpu, 1);
  std::vector<ModelSnapshot> snapshots_;
  Dispatcher dispatcher_{{.session_limit = {1000, 1 << 20}}, clock_};
  HealthService health_;
  Router router_;
};

}  // namespace

bool Token(absl::string_view bytes) {
  StateToken::Decode(bytes, "s").IgnoreError();
  const Fingerprint checksum = Fingerprint::Of(bytes.data(), bytes.size());
  reflex::v1::EvaluateStepRequest request;
  request.set_model("gru");
  request.add_sessions("s");
  request.add_inputs()->mutable_values()->Resize(2, 0.5F);
  std::string& state = *request.add_states() = std::string(bytes);
  // A log has the token inside it, and is checked by its marks.
  if (!state.starts_with("RXL"))
    state.append(reinterpret_cast<const char*>(&checksum), sizeof(checksum));
  request.set_return_states(true);
  OneExchange exchange;
  if (!exchange.Run(Served::Fresh().route(0), request.SerializeAsString()))
    return false;
  reflex::v1::EvaluateStepResponse response;
  Require(response.ParseFromString(exchange.reply), "a reply is well formed");
  Require(!FindNonFinite(response.outputs(0).values()), "an action is finite");
  const auto next = StateToken::Decode(response.states(0), "s");
  Require(next.ok() &&
              next->step > StateToken::Decode(request.states(0), "s")->step,
          "a step gives a later token");
  return true;
}

bool Requests(absl::string_view bytes) {
  Served& served = Served::Fresh();
  bool all = true;
  for (const absl::string_view message : absl::StrSplit(bytes, "\nNEXT\n")) {
    all &= !message.empty() &&
           OneExchange().Run(served.route(static_cast<uint8_t>(message[0]) %
                                          std::size(kMethods)),
                             message.substr(1));
  }
  return all;
}

bool Openpi(absl::string_view bytes) {
  const std::vector<absl::string_view> parts =
      absl::StrSplit(bytes, "\nNEXT\n");
  openpi::Conversation conversation(Served::Fresh().dispatcher(),
                                    {.role = Role::kRobot}, parts[0], 1);
  Require(!conversation.Greeting().empty(), "the server speaks first");
  OneExchange receiver;
  for (const absl::string_view part : absl::MakeSpan(parts).subspan(1)) {
    // A copy, so that a read beyond its end is noticed.
    const std::vector<char> message(part.begin(), part.end());
    const auto answered = std::make_shared<std::promise<absl::Status>>();
    conversation.Answer({message.data(), message.size()}, receiver,
                        [answered](const absl::StatusOr<openpi::Reply>& reply) {
                          answered->set_value(reply.status());
                        });
    const absl::Status status = answered->get_future().get();
    Require(!absl::IsInternal(status), "a refusal names its cause");
    if (!status.ok()) return false;
  }
  return true;
}

bool SharedMemory(absl::string_view bytes) {
  using shared_memory::Mailbox;
  static auto* const kRig = new SharedMemoryRig;
  const SharedCallContext context = kRig->ContextFor(Served::Fresh().router());
  const std::vector<absl::string_view> parts =
      absl::StrSplit(bytes, "\nNEXT\n");
  std::array<int, 2> pair{};
  Require(socketpair(AF_UNIX, SOCK_STREAM, 0, pair.data()) == 0, "a socket");
  send(pair[0], parts[0].data(), parts[0].size(), MSG_DONTWAIT);
  bool accepted = kRig->Accept(context, pair[1])->is_open();
  close(pair[0]);

  constexpr size_t kCapacity = shared_memory::kMinCapacity;
  const auto [client, server] = kRig->Connect(context, kCapacity);
  char* const memory = client->Prepare(0) - Mailbox::kMessageOffset;
  auto& replies =
      *reinterpret_cast<Mailbox*>(memory + Mailbox::BytesFor(kCapacity));
  for (const absl::string_view part : absl::MakeSpan(parts).subspan(1)) {
    part.copy(memory + Mailbox::kCacheLine, 2 * kCapacity);
    replies.label = shared_memory::Label{};
    kRig->Serve(*server);
    const uint32_t size = replies.label.load().bytes;
    if ((size & shared_memory::Label::kNeedsRoom) != 0) continue;
    reflex::v1::EvaluateStepResponse reply;
    Require(size <= kCapacity &&
                reply.ParseFromArray(replies.message(), static_cast<int>(size)),
            "a reply is well formed, and stays in its mailbox");
    accepted &= !reply.outputs().empty();
  }
  return accepted;
}

}  // namespace reflexd::fuzz
