#include "server/store/postgres.h"

#include <libpq-fe.h>
#include <openssl/ssl.h>
#include <poll.h>

#include <algorithm>
#include <deque>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/base/status.h"

namespace reflexd {
namespace {

constexpr Oid kBytea = 17;
constexpr Oid kBigint = 20;
constexpr Oid kText = 25;
constexpr int kBinary = 1;

using PostgresResult = std::unique_ptr<PGresult, void (*)(PGresult*)>;

void AppendBigEndian(uint64_t value, int bytes, std::string& out) {
  while (bytes-- > 0) out += static_cast<char>(value >> (8 * bytes));
}

std::string BigintBytes(uint64_t value) {
  std::string bytes;
  AppendBigEndian(value, 8, bytes);
  return bytes;
}

std::string ArrayOf(Oid type, absl::Span<const std::string> elements) {
  std::string bytes;
  // One axis, no nulls, and then the axis' length and first index.
  for (const size_t field :
       {size_t{1}, size_t{0}, size_t{type}, elements.size(), size_t{1}})
    AppendBigEndian(field, 4, bytes);
  for (const std::string& element : elements) {
    AppendBigEndian(element.size(), 4, bytes);
    bytes += element;
  }
  return bytes;
}

struct Parameters {
  std::vector<Oid> types;
  std::vector<const char*> values;
  std::vector<int> lengths;
  std::deque<std::string> numbers;
  bool has_nul_in_text = false;

  void Add(Oid type, absl::string_view bytes) {
    types.push_back(type);
    values.push_back(bytes.empty() ? "" : bytes.data());  // Null is NULL.
    lengths.push_back(static_cast<int>(bytes.size()));
  }
  void operator()(uint64_t number) {
    Add(kBigint, numbers.emplace_back(BigintBytes(number)));
  }
  void operator()(int64_t number) { (*this)(static_cast<uint64_t>(number)); }
  void operator()(absl::string_view text) {
    has_nul_in_text = has_nul_in_text || absl::StrContains(text, '\0');
    Add(kText, text);
  }
  // Its type is left to the statement, since it may be an array.
  void operator()(Sql::Blob blob) { Add(0, blob.bytes); }
};

class PostgresRow final : public Sql::Row {
 public:
  PostgresRow(const PGresult* result, int row) : result_(result), row_(row) {}

  int64_t Integer(int column) const override {
    uint64_t value = 0;
    for (const char byte : Bytes(column))
      value = value << 8 | static_cast<uint8_t>(byte);
    return static_cast<int64_t>(value);
  }
  std::string Bytes(int column) const override {
    return {PQgetvalue(result_, row_, column),
            static_cast<size_t>(PQgetlength(result_, row_, column))};
  }

 private:
  const PGresult* result_;
  int row_;
};

std::string OneLine(absl::string_view text) {
  return absl::StrJoin(
      absl::StrSplit(text, absl::ByAnyChar(" \t\n"), absl::SkipEmpty()), " ");
}

absl::Status StatusOfResult(const PGresult* result) {
  if (PQresultStatus(result) != PGRES_FATAL_ERROR) return absl::OkStatus();
  const char* field = PQresultErrorField(result, PG_DIAG_SQLSTATE);
  const absl::string_view state = field == nullptr ? "08" : field;
  const char* primary = PQresultErrorField(result, PG_DIAG_MESSAGE_PRIMARY);
  const std::string message =
      OneLine(primary == nullptr ? PQresultErrorMessage(result) : primary);
  if (state == "53100") {
    return absl::ResourceExhaustedError(
        "the database's disk is full, so nothing was changed; free space, or "
        "delete a model");
  }
  if (state == "42501") {
    return absl::FailedPreconditionError(
        "the database refused: " + message +
        "; make this user the owner of the database, or of its schema reflexd");
  }
  if (state == "23505") {
    return absl::AbortedError(
        "another request took the same request id meanwhile; give each its "
        "own");
  }
  // The connection, a standby, a deadlock, resources, a lock, a shutdown.
  for (const char* passing : {"08", "25", "40", "53", "55", "57"}) {
    if (absl::StartsWith(state, passing))
      return absl::UnavailableError("the database failed: " + message);
  }
  return absl::InternalError("the database failed: " + message);
}

// libpq may ask OpenSSL for as little as 8 KiB of a TLS record, and poolers
// write records of 16 KiB. The rest has then left the socket, so poll() does
// not see it, and only libpq's blocking calls look for it.
bool HasDecryptedInput(PGconn* connection) {
  const auto* tls = static_cast<const SSL*>(PQsslStruct(connection, "OpenSSL"));
  return tls != nullptr && SSL_pending(tls) > 0;
}

// Waits for `events`, which include input. Returns false if none came in time.
bool AwaitSocket(PGconn* connection, int16_t events, TimePoint deadline) {
  if (HasDecryptedInput(connection)) return true;
  pollfd socket{PQsocket(connection), events};
  const auto left =
      std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock().Now());
  return poll(&socket, 1,
              static_cast<int>(std::max<int64_t>(left.count(), 0))) != 0;
}

// libpq quotes what it cannot parse, and takes the end of a password with a
// bare '@' or '/' for a host or a database, which it then names.
absl::Status CheckUri(const std::string& uri) {
  PQconninfoOption* options = PQconninfoParse(uri.c_str(), nullptr);
  PQconninfoFree(options);
  const size_t start = uri.find("://");
  const size_t at = uri.substr(0, uri.rfind('?')).rfind('@');
  if (options != nullptr &&
      (at == std::string::npos || uri.find_first_of("@/", start + 3) == at)) {
    return absl::OkStatus();
  }
  return Invalid(
      "it is not postgresql://USER:PASSWORD@HOST:PORT/DATABASE?OPTION=VALUE; "
      "percent-encode any @, / or %% within a part, or set PGPASSWORD");
}

}  // namespace

void Postgres::Closer::operator()(pg_conn* connection) const {
  PQfinish(connection);
}

absl::StatusOr<std::unique_ptr<Postgres>> Postgres::Connect(
    const std::string& uri) {
  RETURN_IF_ERROR(CheckUri(uri));
  // The URI overrides what comes before it.
  const char* keys[] = {"connect_timeout",      "application_name",
                        "target_session_attrs", "dbname",
                        "client_encoding",      nullptr};
  const char* values[] = {"3",         "reflexd", "read-write",
                          uri.c_str(), "UTF8",    nullptr};
  auto postgres = std::make_unique<Postgres>();
  PGconn* connection = PQconnectdbParams(keys, values, /*expand_dbname=*/1);
  postgres->connection_.reset(connection);
  if (PQstatus(connection) != CONNECTION_OK) {
    return absl::UnavailableError("cannot connect to the database: " +
                                  OneLine(PQerrorMessage(connection)));
  }
  PQsetnonblocking(connection, 1);
  PQsetNoticeProcessor(
      connection, [](void*, const char*) {}, nullptr);
  // The timeouts free what a replica held or waited for when it vanished.
  RETURN_IF_ERROR(postgres->RunScript(
      "SET search_path = reflexd; SET lock_timeout = '10s';"
      "SET idle_in_transaction_session_timeout = '60s';"
      "SET default_transaction_isolation = 'read committed'"));
  return postgres;
}

std::string Postgres::ArrayOfBlobs(absl::Span<const std::string> blobs) {
  return ArrayOf(kBytea, blobs);
}

std::string Postgres::ArrayOfTexts(absl::Span<const std::string> texts) {
  return ArrayOf(kText, texts);
}

std::string Postgres::ArrayOfIntegers(absl::Span<const int64_t> integers) {
  std::vector<std::string> elements;
  for (const int64_t integer : integers)
    elements.push_back(BigintBytes(integer));
  return ArrayOf(kBigint, elements);
}

bool Postgres::Reusable() {
  // A server says nothing to an idle connection but goodbye.
  return PQtransactionStatus(connection_.get()) == PQTRANS_IDLE &&
         !AwaitSocket(connection_.get(), POLLIN, Clock().Now());
}

absl::Status Postgres::RunScript(const std::string& sql) {
  return Collect(PQsendQuery(connection_.get(), sql.c_str()), nullptr);
}

absl::Status Postgres::Begin() { return Run("BEGIN"); }

absl::Status Postgres::Execute(const char* sql, Arguments arguments,
                               const Visitor& visit) {
  Parameters parameters;
  for (const Argument& argument : arguments) std::visit(parameters, argument);
  if (parameters.has_nul_in_text)
    return absl::NotFoundError("no name in the store has a NUL character");
  const std::vector<int> formats(arguments.size(), kBinary);
  return Collect(PQsendQueryParams(
                     connection_.get(), sql, static_cast<int>(arguments.size()),
                     parameters.types.data(), parameters.values.data(),
                     parameters.lengths.data(), formats.data(), kBinary),
                 visit);
}

absl::Status Postgres::Collect(int sent, const Visitor& visit) {
  if (sent == 0) return Lost(PQerrorMessage(connection_.get()));
  const TimePoint deadline = Clock().Now() + patience_;
  absl::Status status;
  while (true) {
    RETURN_IF_ERROR(AwaitResult(deadline));
    const PostgresResult result(PQgetResult(connection_.get()), PQclear);
    if (result == nullptr) return status;
    status.Update(StatusOfResult(result.get()));
    for (int row = 0; visit && status.ok() && row < PQntuples(result.get());
         ++row)
      status = visit(PostgresRow(result.get(), row));
  }
}

absl::Status Postgres::AwaitResult(TimePoint deadline) {
  PGconn* connection = connection_.get();
  while (true) {
    const int unsent = PQflush(connection);
    if (unsent == 0 && PQisBusy(connection) == 0) return absl::OkStatus();
    if (unsent < 0) return Lost(PQerrorMessage(connection));
    if (!AwaitSocket(connection, unsent > 0 ? POLLIN | POLLOUT : POLLIN,
                     deadline))
      return Lost("it did not answer in time");
    if (PQconsumeInput(connection) == 0)
      return Lost(PQerrorMessage(connection));
  }
}

absl::StatusOr<std::vector<std::string>> Postgres::Notifications(
    Duration wait) {
  std::vector<std::string> payloads;
  const auto take = [&] {
    while (PGnotify* notification = PQnotifies(connection_.get())) {
      payloads.emplace_back(notification->extra);
      PQfreemem(notification);
    }
  };
  take();
  if (payloads.empty())
    AwaitSocket(connection_.get(), POLLIN, Clock().Now() + wait);
  do {
    if (PQconsumeInput(connection_.get()) == 0)
      return Lost(PQerrorMessage(connection_.get()));
    take();
  } while (HasDecryptedInput(connection_.get()));
  return payloads;
}

absl::Status Postgres::Lost(absl::string_view why) {
  absl::Status status = absl::UnavailableError(absl::StrFormat(
      "lost the connection to the database (%s); a change may or "
      "may not have been made, so send it again with the same "
      "request id",
      OneLine(why)));
  connection_.reset();
  return status;
}

}  // namespace reflexd
