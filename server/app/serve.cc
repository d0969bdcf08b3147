#include "server/app/serve.h"

#include <algorithm>
#include <csignal>

#include "core/base/status.h"
#include "server/app/front_door.h"
#include "server/app/repeat.h"
#include "server/app/replication.h"
#include "server/app/upkeep.h"
#include "server/experience/recording.h"
#include "server/experience/step_stream.h"
#include "server/learning/reward_learner.h"
#include "server/lifecycle/saved_sessions.h"
#include "server/lifecycle/stored_session_source.h"
#include "server/observe/log.h"
#include "server/open_inference/service.h"
#include "server/rollouts/canary_watch.h"
#include "server/rollouts/outcome_stream.h"
#include "server/rollouts/shadows.h"
#include "server/services/services.h"
#include "server/store/shared_store.h"
#include "server/training/jobs.h"

namespace reflexd {
namespace {

constexpr std::chrono::milliseconds kRolloutPeriod(100);

// Takes SIGTERM and SIGINT from every thread that starts after it.
class StopSignals {
 public:
  StopSignals() {
    sigemptyset(&signals_);
    sigaddset(&signals_, SIGTERM);
    sigaddset(&signals_, SIGINT);
    pthread_sigmask(SIG_BLOCK, &signals_, nullptr);
    // Each of these has an error code that does as well.
    std::signal(SIGPIPE, SIG_IGN);
    std::signal(SIGXFSZ, SIG_IGN);
  }

  int Wait() const {
    int signal = 0;
    sigwait(&signals_, &signal);
    return signal;
  }

  void WaitAtMost(Duration time) const {
    const auto seconds = std::chrono::floor<std::chrono::seconds>(time);
    const timespec limit = {seconds.count(), (time - seconds).count()};
    sigtimedwait(&signals_, nullptr, &limit);
  }

 private:
  sigset_t signals_{};
};

bool KeepsNothing(const ServerOptions& options) {
  return options.data_dir.empty() && options.store.empty();
}

DirectoryStamp StampOf(const ServerOptions& options, Store& store) {
  return {options.store.empty() ? options.data_dir : "", store};
}

absl::Status Suspend(Dispatcher& dispatcher, Store& store,
                     const ServerOptions& options) {
  if (KeepsNothing(options)) return absl::OkStatus();
  ASSIGN_OR_RETURN(
      const int64_t saved,
      Within("cannot save the sessions",
             SuspendSessions(dispatcher, store, StampOf(options, store))));
  Log(LogLevel::kInfo, "sessions_saved", {{"sessions", saved}});
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Store>> OpenStore(const ServerOptions& options) {
  if (!options.store.empty()) return OpenPostgresStore(options.store);
  auto store = OpenSqliteStore(options.data_dir);
  if (store.ok()) return store;
  // The directory may be the default one, which the user never chose.
  return absl::Status(
      store.status().code(),
      absl::StrCat(store.status().message(),
                   " (--data-dir names another directory, and --data-dir none "
                   "keeps nothing)"));
}

absl::Status Listen(Catalog& catalog, Store& store, Devices& devices,
                    Dispatcher& dispatcher, const ServerOptions& options,
                    FrontDoor& door, const StopSignals& signals) {
  HealthService& health = door.health();
  SharedStore* const shared = store.shared();
  MemoryBudget transfers(
      std::max(2 * options.max_upload_bytes, int64_t{1} << 30));
  StepStream stored_steps(Recorder::kStore);
  StepStream latest_steps(Recorder::kMemory);
  OutcomeStream outcomes;
  Shadows shadows(dispatcher, catalog.options().recent);
  ExplorationStream explored_steps;
  ExperienceLog log(
      catalog, dispatcher, store,
      {&stored_steps, &latest_steps, &outcomes, &shadows, &explored_steps});
  Explorations explorations(catalog, store, devices, dispatcher, log);
  Jobs jobs(catalog, store, devices, options.max_training_bytes,
            LearnerFactoryWith(explorations));
  RETURN_IF_ERROR(Within("cannot read the training jobs", jobs.Load()));
  if (shared != nullptr) explorations.Follow(jobs.List(), Duration::zero());
  Recordings recordings(log, catalog, dispatcher, store);
  CanaryWatch canaries(catalog, dispatcher, log);
  Router router;
  const MetricsSource collect = [&](MetricSink& sink) {
    door.Collect(sink);
    router.Collect(sink);
    dispatcher.Collect(sink);
    jobs.Collect(sink);
    log.Collect(sink);
    shadows.Collect(sink);
    CollectEndedCanaries(catalog, sink);
    sink.AddGauge("reflexd_store_connected", "Whether the store is in reach.",
                  {}, shared == nullptr || shared->connected() ? 1 : 0);
  };
  ModelsThreads models_threads;
  TrainingThreads training_threads;
  AddInferenceService(router, dispatcher);
  AddModelsService(router, catalog, store, devices, dispatcher, transfers,
                   models_threads);
  AddRolloutReports(router, catalog, dispatcher, log, shadows, models_threads);
  AddMetricsReport(router, collect, models_threads);
  AddTrainingService(router, jobs, recordings, transfers, training_threads);
  AddOpenInferenceService(router, dispatcher, health, options.session_ttl);
  AddReflectionService(router);
  health.AddTo(router);

  ASSIGN_OR_RETURN(const FrontDoor::Metrics metrics,
                   door.ServeMetrics(collect));

  // Its sessions are always new, so it need not wait for the saved ones.
  ASSIGN_OR_RETURN(auto websockets, door.ServeWebSockets(dispatcher));
  ASSIGN_OR_RETURN(
      const int64_t resumed,
      Within("cannot resume the saved sessions",
             ResumeSessions(dispatcher, store, StampOf(options, store))));
  const auto server = door.Serve(router);
  if (!server.ok()) {
    RETURN_IF_ERROR(Suspend(dispatcher, store, options));
    return server.status();
  }
  const Upkeep upkeep(catalog, dispatcher, devices, health, shared != nullptr);
  const std::jthread shadowing = RepeatInBackground(
      "reflexd-shadow", kRolloutPeriod, [&] { shadows.CatchUp(); });
  const std::jthread watching = RepeatInBackground(
      "reflexd-canary", kRolloutPeriod, [&] { canaries.Look(); });
  std::optional<Replication> replication;
  if (shared != nullptr)
    replication.emplace(catalog, jobs, explorations, store,
                        options.session_ttl);
  health.Set(HealthService::Condition::kReady);
  Log(LogLevel::kInfo, "ready",
      {{"listen", door.address()},
       {"websocket_listen", door.websocket_address()},
       {"unix_socket", options.unix_socket},
       {"metrics_listen", door.metrics_address()},
       {"health_listen", door.health_address()},
       {"data_dir", options.data_dir.empty() ? "none" : options.data_dir},
       {"max_connections", door.max_connections()},
       {"threads", options.threads},
       {"sessions_resumed", resumed}});

  const int signal = signals.Wait();
  // Before a proxy moves any robot away.
  if (shared != nullptr) shared->AnnounceDrain();
  health.Set(HealthService::Condition::kDraining);
  Log(LogLevel::kInfo, "draining",
      {{"signal", signal == SIGTERM ? "SIGTERM" : "SIGINT"}});
  // Traffic still arrives for a while after Kubernetes sends SIGTERM. A person
  // who presses Ctrl-C, or signals again, does not want to wait.
  if (signal == SIGTERM) signals.WaitAtMost(options.drain);
  // Their sessions end with their connections, and so are not worth saving.
  websockets.reset();
  dispatcher.pacer().Stop();  // Or the server would wait for held steps.
  // Before the server stops, which may wait for a conversion.
  return Suspend(dispatcher, store, options);
}

}  // namespace

absl::Status Serve(const ServerOptions& options) {
  const StopSignals signals;
  FrontDoor door(options);
  RETURN_IF_ERROR(door.Open());
  ASSIGN_OR_RETURN(const auto store, OpenStore(options));

  ASSIGN_OR_RETURN(const auto devices,
                   Devices::Open(options.device, options.threads));
  const Clock clock;
  Dispatcher dispatcher({.threads = options.threads,
                         .session_limit = options.session_limit,
                         .session_ttl = options.session_ttl,
                         .max_queue_time = options.max_queue_time,
                         .max_request_bytes = options.max_request_bytes},
                        clock);
  const Duration recent = options.session_ttl == Duration::zero()
                              ? std::chrono::minutes(10)
                              : options.session_ttl;
  Catalog catalog({.max_upload_bytes = options.max_upload_bytes,
                   .max_model_bytes = options.max_model_bytes,
                   .recent = recent,
                   .require_steps = options.require_steps},
                  *store, *devices, dispatcher);
  std::optional<StoredSessionSource> source;
  if (store->shared() != nullptr)
    dispatcher.set_source(
        &source.emplace(*store->shared(), catalog, options.session_ttl));
  RETURN_IF_ERROR(StartModels(catalog, *store, *devices, options.models));
  RETURN_IF_ERROR(
      Listen(catalog, *store, *devices, dispatcher, options, door, signals));
  Log(LogLevel::kInfo, "stopped");
  return absl::OkStatus();
}

}  // namespace reflexd
