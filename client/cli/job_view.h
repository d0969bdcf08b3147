#pragma once

#include <string>

#include "client/cli/connection.h"

namespace reflexd::cli {

// "running", "succeeded" and so on.
std::string StateText(const reflex::v1::Job& job);

// "published step 500 as version 2 (active)".
std::string PublicationText(const reflex::v1::Publication& made);

// Its curve of loss or of return, where it stands, and what it has published.
void PrintJob(const Settings& settings, const reflex::v1::Job& job);

// Shows a job's progress until it stops, also across a restart of the server,
// and prints the result. Any end but success is an error.
enum class OnInterrupt { kLeave, kCancel };
absl::Status FollowJob(const Settings& settings, const std::string& id,
                       OnInterrupt on_interrupt);

}  // namespace reflexd::cli
