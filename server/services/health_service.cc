#include "server/services/health_service.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "core/base/text.h"
#include "grpc/health/v1/health.pb.h"
#include "server/transport/router.h"

namespace reflexd {

using Request = grpc::health::v1::HealthCheckRequest;
using Response = grpc::health::v1::HealthCheckResponse;

class HealthService::Watch final : public Handler {
 public:
  explicit Watch(HealthService& health) : health_(health) {}

  Message& request() override { return request_; }
  void OnRequest(RpcCall& call) override { OnSent(call); }

  void OnSent(RpcCall& call) override {
    call_ = &call;
    const MutexLock lock(health_.mutex_);
    if (call.cancelled()) return call.Finish(absl::CancelledError());
    if (!SendNews()) health_.waiting_.insert(this);
  }

  void OnCancel() override {
    const MutexLock lock(health_.mutex_);
    if (health_.waiting_.erase(this) > 0) call_->Finish(absl::CancelledError());
  }

  // Returns whether there was any. The service's mutex is held.
  bool SendNews() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    const int status = health_.StatusOf(request_.service());
    if (status == response_.status()) return false;
    response_.set_status(static_cast<Response::ServingStatus>(status));
    call_->Reply(response_);
    return true;
  }

 private:
  HealthService& health_;
  RpcCall* call_ = nullptr;
  Request request_;
  Response response_;
};

void HealthService::AddTo(Router& router) {
  router.AddFunction(
      "grpc.health.v1.Health.Check",
      +[](HealthService& health, const Request& request, Response& response) {
        const MutexLock lock(health.mutex_);
        const int status = health.StatusOf(request.service());
        response.set_status(static_cast<Response::ServingStatus>(status));
        if (status != Response::SERVICE_UNKNOWN) return absl::OkStatus();
        return absl::NotFoundError(absl::StrFormat(
            "no service is named %s; ask for '' (readiness) or 'liveness'",
            Quote(request.service())));
      },
      *this);
  router.Add("grpc.health.v1.Health.Watch",
             [this] { return std::make_unique<Watch>(*this); });
}

void HealthService::Set(Condition condition) {
  const MutexLock lock(mutex_);
  condition_ = std::max(condition_, condition);
  std::erase_if(waiting_, [](Watch* watch) { return watch->SendNews(); });
}

HealthService::Condition HealthService::condition() const {
  const MutexLock lock(mutex_);
  return condition_;
}

int HealthService::StatusOf(const std::string& service) const {
  const auto serving_if = [](bool good) {
    return good ? Response::SERVING : Response::NOT_SERVING;
  };
  if (service == "liveness")
    return serving_if(condition_ != Condition::kFailed);
  if (service.empty() ||
      google::protobuf::DescriptorPool::generated_pool()->FindServiceByName(
          service) != nullptr) {
    return serving_if(condition_ == Condition::kReady);
  }
  return Response::SERVICE_UNKNOWN;
}

}  // namespace reflexd
