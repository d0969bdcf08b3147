#include "server/app/serve.h"

#include <sys/resource.h>

#include <algorithm>
#include <csignal>

#include "core/base/status.h"
#include "server/app/repeat.h"
#include "server/app/replication.h"
#include "server/app/upkeep.h"
#include "server/lifecycle/drained_sessions.h"
#include "server/lifecycle/saved_sessions.h"
#include "server/observe/log.h"
#include "server/observe/metrics_server.h"
#include "server/open_inference/service.h"
#include "server/services/health_service.h"
#include "server/services/services.h"
#include "server/store/shared_store.h"
#include "server/training/jobs.h"
#include "server/transport/router.h"
#include "server/transport/rpc_server.h"

namespace reflexd {
namespace {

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

// Each robot's connection is a file, and the usual soft limit is 1,024.
void RaiseFileLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

bool KeepsNothing(const ServerOptions& options) {
  return options.data_dir.empty() && options.store.empty();
}

absl::Status Suspend(Catalog& catalog, const ServerOptions& options) {
  if (KeepsNothing(options)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const int64_t saved, Within("cannot save the sessions",
                                               SuspendSessions(catalog)));
  Log(LogLevel::kInfo, "sessions_saved", {{"sessions", saved}});
  return absl::OkStatus();
}

// What is set up before the models, which may take long to load: so a mistake
// shows at once, and probes are answered meanwhile.
struct FrontDoor {
  Security security;
  std::jthread reloading;
  std::optional<Address> metrics_address;
  HealthService health;
  Router probes;
  std::unique_ptr<RpcServer> probe_server;

  absl::Status Open(const ServerOptions& options) {
    RETURN_IF_ERROR(
        Within("--listen", CheckCanListen(options.listen).status()));
    RETURN_IF_ERROR(
        security.Load(options.security, !IsLoopback(options.listen)));
    reloading =
        Repeat(std::chrono::milliseconds(500), [this] { security.Reload(); });
    if (!options.unix_socket.empty()) {
      RETURN_IF_ERROR(
          Within("--unix-socket", CheckCanListenOnSocket(options.unix_socket)));
    }
    if (options.metrics_listen) {
      ASSIGN_OR_RETURN(
          metrics_address,
          Within("--metrics-listen", CheckCanListen(*options.metrics_listen)));
    }
    if (!options.health_listen) return absl::OkStatus();
    RETURN_IF_ERROR(Within("--health-listen",
                           CheckCanListen(*options.health_listen).status()));
    health.AddTo(probes);
    ASSIGN_OR_RETURN(probe_server,
                     RpcServer::Start({.address = options.health_listen->Text(),
                                       .max_request_bytes = 4096},
                                      probes));
    return absl::OkStatus();
  }
};

absl::Status Listen(Catalog& catalog, const ServerOptions& options,
                    FrontDoor& door, const StopSignals& signals) {
  HealthService& health = door.health;
  std::optional<Address>& metrics_address = door.metrics_address;
  Jobs jobs(catalog, options.max_training_bytes);
  RETURN_IF_ERROR(Within("cannot read the training jobs", jobs.Load()));
  const SharedStore* const shared = catalog.store().shared();
  Router router;
  ModelsThreads models_threads;
  TrainingThreads training_threads;
  AddInferenceService(router, catalog.dispatcher());
  AddModelsService(router, catalog, models_threads);
  AddTrainingService(router, jobs, training_threads);
  AddOpenInferenceService(router, catalog.dispatcher(), health,
                          options.session_ttl);
  AddReflectionService(router);
  health.AddTo(router);

  std::unique_ptr<MetricsServer> metrics;
  if (metrics_address) {
    ASSIGN_OR_RETURN(
        metrics,
        MetricsServer::Start(metrics_address->Text(), [&](MetricSink& sink) {
          router.Collect(sink);
          catalog.dispatcher().Collect(sink);
          jobs.Collect(sink);
          sink.AddGauge("reflexd_store_connected",
                        "Whether the store is in reach.", {},
                        shared == nullptr || shared->connected() ? 1 : 0);
        }));
    metrics_address->port = metrics->port();
  }

  ASSIGN_OR_RETURN(
      const int64_t resumed,
      Within("cannot resume the saved sessions", ResumeSessions(catalog)));
  // gRPC lets one thread poll at a time, so more loops mean more hand-overs.
  const int loops = std::max(options.threads / 2, 1);
  const auto server =
      RpcServer::Start({.address = options.listen.Text(),
                        .unix_socket = options.unix_socket,
                        .threads = loops,
                        .certificates = door.security.certificates(),
                        .tokens = door.security.tokens()},
                       router);
  if (!server.ok()) {
    RETURN_IF_ERROR(Suspend(catalog, options));
    return server.status();
  }
  const Upkeep upkeep(catalog, health);
  std::optional<Replication> replication;
  if (shared != nullptr)
    replication.emplace(catalog, jobs, options.session_ttl);
  health.Set(HealthService::Condition::kReady);
  Log(LogLevel::kInfo, "ready",
      {{"listen", Address{options.listen.host, (*server)->port()}.Text()},
       {"metrics_listen", metrics ? metrics_address->Text() : "off"},
       {"health_listen",
        door.probe_server
            ? Address{options.health_listen->host, door.probe_server->port()}
                  .Text()
            : "off"},
       {"threads", options.threads},
       {"sessions_resumed", resumed}});

  const int signal = signals.Wait();
  health.Set(HealthService::Condition::kDraining);
  Log(LogLevel::kInfo, "draining",
      {{"signal", signal == SIGTERM ? "SIGTERM" : "SIGINT"}});
  // Traffic still arrives for a while after Kubernetes sends SIGTERM. A person
  // who presses Ctrl-C, or signals again, does not want to wait.
  if (signal == SIGTERM) signals.WaitAtMost(options.drain);
  // Before the server stops, which may wait for a conversion.
  return Suspend(catalog, options);
}

}  // namespace

absl::Status Serve(const ServerOptions& options) {
  const StopSignals signals;
  RaiseFileLimit();
  if (KeepsNothing(options)) {
    Log(LogLevel::kWarning, "no_data_dir",
        {{"remedy",
          "give --data-dir to keep uploads, statistics and sessions across "
          "restarts"}});
  }
  ASSIGN_OR_RETURN(const auto store, options.store.empty()
                                         ? OpenSqliteStore(options.data_dir)
                                         : OpenPostgresStore(options.store));
  FrontDoor door;
  RETURN_IF_ERROR(door.Open(options));

  ASSIGN_OR_RETURN(const auto devices,
                   Devices::Open(options.device, options.threads));
  const Clock clock;
  Dispatcher dispatcher({.threads = options.threads,
                         .session_limit = options.session_limit,
                         .session_ttl = options.session_ttl,
                         .max_queue_time = options.max_queue_time},
                        clock);
  const Duration recent = options.session_ttl == Duration::zero()
                              ? std::chrono::minutes(10)
                              : options.session_ttl;
  Catalog catalog({.max_upload_bytes = options.max_upload_bytes,
                   .max_model_bytes = options.max_model_bytes,
                   .recent = recent,
                   .require_steps = options.require_steps},
                  *store, *devices, dispatcher);
  std::optional<DrainedSessions> drained;
  if (store->shared() != nullptr)
    dispatcher.set_source(&drained.emplace(catalog, options.session_ttl));
  RETURN_IF_ERROR(StartModels(catalog, options.models));
  RETURN_IF_ERROR(Listen(catalog, options, door, signals));
  Log(LogLevel::kInfo, "stopped");
  return absl::OkStatus();
}

}  // namespace reflexd
