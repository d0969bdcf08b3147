#include "server/sessions/step_job.h"

#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd {

void StepJob::RefuseRow(size_t row, const absl::Status& status,
                        std::optional<uint64_t> expected_step) {
  Refusal& refusal = result.rows[row].refusal;
  if (!refusal.status.ok()) return;
  refusal = {Within(absl::StrFormat("row %d (session %s)", row,
                                    Quote(request.sessions[row])),
                    status),
             row, expected_step};
  if (!request.partial && (!refused() || result.refusal.row > row)) {
    result.refusal = refusal;
  }
}

}  // namespace reflexd
