#pragma once

#include <memory>

#include "client/cpp/pipe.h"

namespace reflexd {

// Makes a call of EvaluateStep for each request, one at a time.
std::unique_ptr<client::Pipe> NewUnaryPipe(const client::PipeTarget& target);

}  // namespace reflexd
