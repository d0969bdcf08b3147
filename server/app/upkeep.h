#pragma once

#include <map>
#include <string>
#include <thread>

#include "server/observe/clock.h"

namespace reflexd {

class Catalog;
class Devices;
class Dispatcher;
class HealthService;

// Until it is destroyed, regularly sweeps sessions, checks the devices, applies
// gathered statistics and removes versions beyond their retention limit.
class Upkeep {
 public:
  Upkeep(Catalog& catalog, Dispatcher& dispatcher, Devices& devices,
         HealthService& health, bool has_replicas);

 private:
  void WatchSessionsAndDevices();
  void WatchGpu();
  void TendModels();

  Catalog& catalog_;
  Dispatcher& dispatcher_;
  Devices& devices_;
  HealthService& health_;
  const bool has_replicas_;
  bool device_failed_ = false;
  uint64_t rounds_ = 0;
  TimePoint next_trials_;
  // By model. A failure repeats every time, and is logged when it changes.
  std::map<std::string, std::string> last_errors_;
  // Two, because tending can wait long for the store.
  std::jthread watching_;
  std::jthread tending_;
};

}  // namespace reflexd
