// Every method of Models may wait for the disk, so none runs on the thread
// that carries robots' steps.

#include <tuple>
#include <type_traits>

#include "core/base/status.h"
#include "server/lifecycle/download.h"
#include "server/lifecycle/normalization.h"
#include "server/lifecycle/rollout_changes.h"
#include "server/lifecycle/saved_sessions.h"
#include "server/lifecycle/upload.h"
#include "server/lifecycle/versions.h"
#include "server/replay/recording_replay.h"
#include "server/rollouts/rollouts.h"
#include "server/services/analysis_handler.h"
#include "server/services/convert.h"
#include "server/services/describe.h"
#include "server/services/metrics_handler.h"
#include "server/services/pooled_handlers.h"
#include "server/services/services.h"
#include "server/transport/router.h"

namespace reflexd {
namespace {

template <typename Request, typename Response>
class UnaryHandler final : public Handler {
 public:
  using Function = std::function<absl::Status(const Request&, Response&)>;
  UnaryHandler(WorkQueue& queue, Function function)
      : queue_(queue), function_(std::move(function)) {}

  Message& request() override { return request_; }
  void OnRequest(RpcCall& call) override {
    std::string model;
    if constexpr (requires { request_.model(); }) model = request_.model();
    PostCall(
        queue_, call,
        [this, &call] {
          call.ReplyOrFinish(function_(request_, response_), response_);
        },
        model);
  }

 private:
  WorkQueue& queue_;
  Function function_;
  Request request_;
  Response response_;
};

// Feeds a client's stream to a Sink, such as Upload.
template <typename Sink, typename Request, typename Response>
class SinkHandler final : public Handler {
 public:
  // `needs` are the arguments of the Sink's constructor.
  template <typename... Needs>
  SinkHandler(WorkQueue& queue, WorkQueue& finishing, Needs&... needs)
      : queue_(queue), finishing_(finishing), sink_(std::in_place, needs...) {}

  Message& request() override { return request_; }

  void OnRequest(RpcCall& call) override {
    PostCall(queue_, call, [this, &call] {
      if (model_.empty()) model_ = request_.model();
      absl::Status status = sink_->Add(request_);
      status.ok() ? call.Read() : call.Finish(std::move(status));
    });
  }

  void OnRequestsEnd(RpcCall& call) override {
    PostCall(
        finishing_, call,
        [this, &call] {
          const absl::Status status =
              sink_->Finish(response_, [&call] { return call.cancelled(); });
          sink_.reset();  // Freeing a large one takes a while too.
          call.ReplyOrFinish(status, response_);
        },
        model_);
  }

 private:
  WorkQueue& queue_;
  WorkQueue& finishing_;
  std::optional<Sink> sink_;
  std::string model_;
  Request request_;
  Response response_;
};

absl::Status UpdateNormalizationRpc(
    Catalog& catalog, const api::UpdateNormalizationRequest& request,
    api::Normalization& response) {
  std::vector<float> decoded;
  ASSIGN_OR_RETURN(const InputTensor samples,
                   ViewTensor(request.samples(), decoded));
  return UpdateNormalization(catalog, request, samples, response);
}

// The handlers borrow whatever else these are given.
struct Registrar {
  Router& router;

  template <typename H, typename... Needs>
  void Add(const std::string& method, Needs&... needs) const {
    router.Add("reflex.v1.Models." + method,
               [&needs...] { return std::make_unique<H>(needs...); });
  }

  // `function` takes `needs`, and then the request and the response.
  template <typename... Parameters, typename... Needs>
  void Unary(const std::string& method, WorkQueue& queue,
             absl::Status (*function)(Parameters...), Needs&... needs) const {
    using Types = std::tuple<std::remove_cvref_t<Parameters>...>;
    using Request = std::tuple_element_t<sizeof...(Needs), Types>;
    using Response = std::tuple_element_t<sizeof...(Needs) + 1, Types>;
    const auto bound = [function, &needs...](const Request& request,
                                             Response& response) {
      return function(needs..., request, response);
    };
    router.Add("reflex.v1.Models." + method, [&queue, bound] {
      return std::make_unique<UnaryHandler<Request, Response>>(queue, bound);
    });
  }
};

}  // namespace

void AddModelsService(Router& router, Catalog& catalog, Store& store,
                      Devices& devices, Dispatcher& dispatcher,
                      MemoryBudget& transfers, ModelsThreads& threads) {
  const Registrar add{router};
  add.Unary("GetModel", threads.reading, GetModel, catalog);
  add.Unary("ListModels", threads.reading, ListModels, catalog);
  add.Unary("ListSessions", threads.reading, ListSessions, dispatcher);
  add.Unary("GetNormalization", threads.reading, GetNormalization, catalog,
            store);
  add.Add<AnalysisHandler>("AnalyzeModel", catalog, threads.analyzing);

  WorkQueue& changing = threads.changing;
  add.Unary("UpdateModel", changing, UpdateModel, catalog, devices);
  add.Unary("DeleteModel", changing, DeleteModel, catalog, dispatcher);
  add.Unary("ActivateVersion", changing, ActivateVersion, catalog);
  add.Unary("SetCanary", changing, SetCanary, catalog);
  add.Unary("SetShadow", changing, SetShadow, catalog);
  add.Unary("RevokeVersion", changing, RevokeVersion, catalog);
  add.Unary("UpdateNormalization", changing, UpdateNormalizationRpc, catalog);
  add.Unary("RollbackNormalization", changing, RollbackNormalization, catalog,
            store);
  add.Unary("FreezeNormalization", changing, FreezeNormalization, catalog);

  add.Add<SinkHandler<Upload, api::UploadCheckpointRequest,
                      api::UploadCheckpointResponse>>(
      "UploadCheckpoint", threads.transferring, threads.importing, catalog,
      devices, transfers);
  add.Add<SinkHandler<SessionImport, api::ImportSessionsRequest,
                      api::ImportSessionsResponse>>(
      "ImportSessions", threads.transferring, threads.importing, dispatcher,
      transfers);
  add.Add<SinkHandler<RecordingReplay, api::ReplayRecordingRequest,
                      api::ReplayRecordingResponse>>(
      "ReplayRecording", threads.transferring, threads.replaying, dispatcher,
      store, transfers);
  add.Add<SourceHandler<Download, api::DownloadCheckpointRequest,
                        api::DownloadCheckpointResponse>>(
      "DownloadCheckpoint", threads.transferring, catalog, store, transfers);
  add.Add<SourceHandler<SessionExport, api::ExportSessionsRequest,
                        api::ExportSessionsResponse>>(
      "ExportSessions", threads.transferring, dispatcher);
}

void AddMetricsReport(Router& router, const MetricsSource& collect,
                      ModelsThreads& threads) {
  Registrar{router}.Add<MetricsHandler>("GetMetrics", collect, threads.reading);
}

void AddRolloutReports(Router& router, Catalog& catalog, Dispatcher& dispatcher,
                       ExperienceLog& log, Shadows& shadows,
                       ModelsThreads& threads) {
  const Registrar add{router};
  WorkQueue& comparing = threads.comparing;
  add.Unary("GetOutcomes", comparing, GetOutcomes, catalog, dispatcher, log);
  add.Unary("CompareVersions", comparing, CompareVersions, catalog, dispatcher,
            log);
  add.Unary("GetShadow", comparing, GetShadow, catalog, shadows, log);
}

}  // namespace reflexd
