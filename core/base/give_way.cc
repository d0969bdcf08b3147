#include "core/base/give_way.h"

#include <thread>

namespace reflexd {

void YieldIfSliceIsOver() {
  if (this_threads_slice->IsOver(std::chrono::steady_clock::now()))
    std::this_thread::yield();
}

}  // namespace reflexd
