#pragma once

// Which steps get a state token, for a robot that logs its steps. The robot
// keeps the inputs since its last token, and sends both to recover. So a token
// is due whenever the inputs alone would not repeat the step, and before the
// log grows dear to send or to replay.

#include <cstdint>

#include "server/sessions/step_job.h"

namespace reflexd {

// At least the size of each of the request's tokens.
int64_t TokenBytes(const ModelSnapshot& snapshot, const Version& version,
                   const StepRequest& request);

// How many steps share one token, for a job that has been admitted. It is 1 if
// the job's steps cannot be replayed.
int64_t TokenInterval(const StepJob& job);

// `statistics` is the StatisticsId that the row runs with.
inline bool WantsToken(const StepJob& job, size_t row, uint32_t statistics) {
  const StepRequest& request = job.request;
  if (!request.return_states) return false;
  const RowResult& result = job.result.rows[row];
  const LastStep& last = job.claims.rows[row].session->last;
  // A replay knows nothing of guards, so no clamped step may be in a log.
  return request.logged_steps + 1 >= job.claims.token_interval ||
         result.clamped != 0 || result.started || request.has_state(row) ||
         last.statistics != statistics || !last.log_may_follow;
}

}  // namespace reflexd
