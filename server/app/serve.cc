#include "server/app/serve.h"

#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <utility>

#include "core/base/status.h"
#include "core/formats/isolated.h"
#include "server/observe/log.h"
#include "server/observe/metrics_server.h"
#include "server/rpc/health_service.h"
#include "server/rpc/router.h"
#include "server/rpc/rpc_server.h"
#include "server/rpc/services.h"
#include "server/sessions/dispatcher.h"

namespace reflexd {
namespace {

// How often sessions are swept and the devices are checked.
constexpr std::chrono::milliseconds kUpkeepPeriod(100);

// Takes SIGTERM and SIGINT from every thread that starts after it.
class StopSignals {
 public:
  StopSignals() {
    sigemptyset(&signals_);
    sigaddset(&signals_, SIGTERM);
    sigaddset(&signals_, SIGINT);
    pthread_sigmask(SIG_BLOCK, &signals_, nullptr);
    std::signal(SIGPIPE, SIG_IGN);
  }

  // Returns the signal, or 0 if none came in time.
  int Wait(Duration time) const {
    const auto seconds = std::chrono::floor<std::chrono::seconds>(time);
    const timespec limit = {seconds.count(), (time - seconds).count()};
    return std::max(sigtimedwait(&signals_, nullptr, &limit), 0);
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

absl::Status LoadModel(const std::string& name, const std::string& file,
                       const ModelOptions& options, Devices& devices,
                       Dispatcher& dispatcher) {
  ASSIGN_OR_RETURN(Checkpoint checkpoint,
                   LoadCheckpointIsolated(file, options.import));
  for (const std::string& notice : checkpoint.notices) {
    Log(LogLevel::kInfo, "import_notice",
        {{"model", name}, {"notice", notice}});
  }
  ASSIGN_OR_RETURN(
      const VersionPtr version,
      Within(file, Version::Load(1, std::move(checkpoint.graph),
                                 {std::string(FormatName(checkpoint.format)),
                                  std::move(checkpoint.notices)},
                                 devices, options.placement)));
  dispatcher.Add({.name = name,
                  .versions = {{version->number(), version}},
                  .active = version,
                  .require_steps = options.require_steps});
  Log(LogLevel::kInfo, "model_loaded",
      {{"model", name},
       {"version", version->number()},
       {"file", file},
       {"device", version->placement().backend->description()},
       {"reason", version->placement().reason}});
  return absl::OkStatus();
}

// Returns the signal that ended it.
int KeepUp(const StopSignals& signals, const Devices& devices,
           Dispatcher& dispatcher, HealthService& health) {
  bool failed = false;
  while (true) {
    if (const int signal = signals.Wait(kUpkeepPeriod)) return signal;
    dispatcher.Sweep();
    const absl::Status status = devices.health();
    if (status.ok() || std::exchange(failed, true)) continue;
    Log(LogLevel::kError, "device_failed", {{"error", status.message()}});
    health.Set(HealthService::Condition::kFailed);
  }
}

}  // namespace

absl::Status Serve(const ServerOptions& options) {
  const StopSignals signals;
  RaiseFileLimit();
  // Before the models, which may take long to load.
  RETURN_IF_ERROR(Within("--listen", CheckCanListen(options.listen).status()));
  std::optional<Address> metrics_address;
  if (options.metrics_listen) {
    ASSIGN_OR_RETURN(
        metrics_address,
        Within("--metrics-listen", CheckCanListen(*options.metrics_listen)));
  }

  ASSIGN_OR_RETURN(const auto devices,
                   Devices::Open(options.device, options.threads));
  const Clock clock;
  Dispatcher dispatcher({.threads = options.threads,
                         .max_sessions = options.max_sessions,
                         .session_ttl = options.session_ttl},
                        clock);
  for (const auto& [name, file] : options.model_files) {
    const auto found = options.model_options.find(name);
    RETURN_IF_ERROR(
        Within("model '" + name + "'",
               LoadModel(name, file,
                         found == options.model_options.end() ? ModelOptions()
                                                              : found->second,
                         *devices, dispatcher)));
  }

  Router router;
  AddInferenceService(router, dispatcher);
  AddModelsService(router, dispatcher);
  AddReflectionService(router);
  HealthService health(router);

  std::unique_ptr<MetricsServer> metrics;
  if (metrics_address) {
    ASSIGN_OR_RETURN(metrics, MetricsServer::Start(metrics_address->Text(),
                                                   [&](MetricSink& sink) {
                                                     router.Collect(sink);
                                                     dispatcher.Collect(sink);
                                                   }));
    metrics_address->port = metrics->port();
  }
  // gRPC lets one thread poll at a time, so more loops mean more hand-overs.
  const int loops = std::max(options.threads / 2, 1);
  ASSIGN_OR_RETURN(auto server,
                   RpcServer::Start(options.listen.Text(), loops, router));
  Log(LogLevel::kInfo, "ready",
      {{"listen", Address{options.listen.host, server->port()}.Text()},
       {"metrics_listen", metrics ? metrics_address->Text() : "off"},
       {"threads", options.threads}});

  const int signal = KeepUp(signals, *devices, dispatcher, health);
  health.Set(HealthService::Condition::kDraining);
  Log(LogLevel::kInfo, "draining",
      {{"signal", signal == SIGTERM ? "SIGTERM" : "SIGINT"}});
  // Traffic still arrives for a while after Kubernetes sends SIGTERM. A person
  // who presses Ctrl-C, or signals again, does not want to wait.
  if (signal == SIGTERM) signals.Wait(options.drain);
  server.reset();
  Log(LogLevel::kInfo, "stopped");
  return absl::OkStatus();
}

}  // namespace reflexd
