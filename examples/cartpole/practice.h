#pragma once

#include <atomic>
#include <string>

#include "reflexd/client.h"

namespace cartpole {

// Steps many simulated cart-poles that explore, as fast as the server's learner
// lets them, and reports their rewards. Returns once `stop` is set.
absl::Status Practise(const reflexd::client::Client& client,
                      const std::string& model, const std::atomic<bool>& stop);

}  // namespace cartpole
