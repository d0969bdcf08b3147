#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/types/span.h"
#include "server/observe/clock.h"
#include "server/store/sql.h"

struct pg_conn;

namespace reflexd {

// A connection to PostgreSQL. A statement that outlasts its patience, as on a
// server that has lost power, closes the connection and is UNAVAILABLE.
class Postgres final : public Sql {
 public:
  static constexpr std::chrono::seconds kUsualPatience{15};

  static absl::StatusOr<std::unique_ptr<Postgres>> Connect(
      const std::string& uri);

  // For the argument of a $1::bytea[], $1::text[] or $1::bigint[].
  static std::string ArrayOfBlobs(absl::Span<const std::string> blobs);
  static std::string ArrayOfTexts(absl::Span<const std::string> texts);
  static std::string ArrayOfIntegers(absl::Span<const int64_t> integers);

  void set_patience(Duration patience) { patience_ = patience; }
  // Whether it is open, as far as can be told without waiting, and outside a
  // transaction.
  bool Reusable();

  absl::Status RunScript(const std::string& sql) override;
  // The payloads of the notifications that have come, or the first to come
  // within `wait`.
  absl::StatusOr<std::vector<std::string>> Notifications(Duration wait);

 private:
  struct Closer {
    void operator()(pg_conn* connection) const;
  };

  absl::Status Execute(const char* sql, Arguments arguments,
                       const Visitor& visit) override;
  absl::Status Begin() override;
  absl::Status Collect(int sent, const Visitor& visit);
  absl::Status AwaitResult(TimePoint deadline);
  // Closes the connection.
  absl::Status Lost(absl::string_view why);

  std::unique_ptr<pg_conn, Closer> connection_;
  Duration patience_ = kUsualPatience;
};

}  // namespace reflexd
