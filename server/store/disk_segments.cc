// A stream is the folder <stream>.<generation>.<model>. The segment that is
// being written is <number>.segment. A finished one is renamed to
// <number>_<first time>_<last time>.segment, so that neither a start nor a
// query has to open the segments that it does not need.

#include <algorithm>
#include <filesystem>
#include <map>
#include <optional>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "core/base/mutex.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "server/store/data_directory.h"
#include "server/store/segment_file.h"

namespace reflexd {
namespace {

namespace fs = std::filesystem;

constexpr char kSegmentExtension[] = ".segment";
constexpr int64_t kLargestSegment = 16 << 20;
// Segments go whole, so each is a small part of its stream's size and age.
constexpr int64_t kSegmentsInBound = 16;

struct Segment {
  uint64_t number = 0;
  int64_t first_time = std::numeric_limits<int64_t>::max();
  int64_t last_time = 0;
  int64_t bytes = 0;
  bool is_finished = false;

  void Cover(const BlockSummary& block) {
    first_time = std::min(first_time, block.first_time);
    last_time = std::max(last_time, block.last_time);
  }

  std::string FileName() const {
    return absl::StrFormat(
        "%012d%s%s", number,
        is_finished ? absl::StrFormat("_%d_%d", first_time, last_time) : "",
        kSegmentExtension);
  }

  static std::optional<Segment> Named(const fs::path& path) {
    const std::vector<std::string> parts =
        absl::StrSplit(path.stem().string(), '_');
    Segment segment{.is_finished = parts.size() == 3};
    const bool parsed = absl::SimpleAtoi(parts[0], &segment.number) &&
                        (!segment.is_finished ||
                         (absl::SimpleAtoi(parts[1], &segment.first_time) &&
                          absl::SimpleAtoi(parts[2], &segment.last_time)));
    if (!parsed || segment.FileName() != path.filename()) return std::nullopt;
    return segment;
  }
};

std::optional<StreamKey> KeyOfFolder(const std::string& name) {
  const std::vector<std::string> parts =
      absl::StrSplit(name, absl::MaxSplits('.', 2));
  uint64_t generation = 0;
  if (parts.size() != 3 || !absl::SimpleAtoi(parts[1], &generation))
    return std::nullopt;
  return StreamKey{parts[2], generation, parts[0]};
}

// Sorted. What cannot be listed counts as empty.
std::vector<fs::path> EntriesOf(const fs::path& folder) {
  std::vector<fs::path> paths;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    paths.push_back(entry->path());
  }
  std::ranges::sort(paths);
  return paths;
}

class DiskSegments final : public SegmentStore {
 public:
  explicit DiskSegments(fs::path directory) : directory_(std::move(directory)) {
    for (const fs::path& folder : EntriesOf(directory_)) {
      if (const auto key = KeyOfFolder(folder.filename())) Load(*key);
    }
  }

  absl::Status Append(const StreamKey& key, const StreamBounds& bounds,
                      absl::Span<const PackedBlock> blocks) override {
    int64_t bytes = 0;
    for (const PackedBlock& block : blocks) bytes += std::ssize(block.bytes);
    RETURN_IF_ERROR(CheckRoom(bytes));
    Segment segment = SegmentToExtend(key, bounds);
    const bool is_new = segment.bytes == 0;
    if (is_new) RETURN_IF_ERROR(CreateFolder(key));
    const fs::path path = FolderOf(key) / segment.FileName();
    const absl::Status status =
        SegmentFile(path, is_new ? SegmentFile::Mode::kCreate
                                 : SegmentFile::Mode::kAppend)
            .Append(segment.bytes, blocks);
    if (!status.ok() && is_new) {
      std::error_code ignored;
      fs::remove(path, ignored);
      return status;
    }
    if (!status.ok()) {
      // The file may have been deleted, or have reached a limit of its own.
      Finish(key, segment);
      return Append(key, bounds, blocks);
    }
    if (is_new) SyncDirectory(FolderOf(key));
    for (const PackedBlock& block : blocks) segment.Cover(block.summary);
    segment.bytes += bytes;
    const MutexLock lock(mutex_);
    streams_[key][segment.number] = segment;
    return absl::OkStatus();
  }

  absl::Status Read(const StreamKey& key, const BlockQuery& query,
                    const Visitor& visit) override {
    for (const auto& [number, segment] : SegmentsOf(key)) {
      if (!query.Overlaps(segment.first_time, segment.last_time)) continue;
      std::optional<SegmentFile> file;
      {
        // It may have been renamed or removed meanwhile.
        const MutexLock lock(mutex_);
        const auto stream = streams_.find(key);
        if (stream == streams_.end() || !stream->second.contains(number))
          continue;
        file.emplace(FolderOf(key) / stream->second.at(number).FileName(),
                     SegmentFile::Mode::kRead);
      }
      if (absl::IsNotFound(file->status())) continue;
      RETURN_IF_ERROR(file->Read(segment.bytes, query, visit));
    }
    return absl::OkStatus();
  }

  absl::Status Trim(const StreamKey& key, const StreamBounds& bounds) override {
    const Segments segments = SegmentsOf(key);
    int64_t bytes = 0;
    for (const auto& [number, segment] : segments) bytes += segment.bytes;
    const int64_t cutoff = bounds.Cutoff();
    std::error_code error;
    for (const auto& [number, segment] : segments) {
      if (bounds.max_bytes > 0 && bytes <= bounds.max_bytes &&
          segment.last_time >= cutoff)
        continue;
      fs::remove(FolderOf(key) / segment.FileName(), error);
      if (error) return absl::ErrnoToStatus(error.value(), "cannot trim it");
      bytes -= segment.bytes;
      const MutexLock lock(mutex_);
      streams_[key].erase(number);
      if (!streams_[key].empty()) continue;
      streams_.erase(key);
      fs::remove(FolderOf(key), error);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<StreamKey>> List() override {
    std::vector<StreamKey> keys;
    const MutexLock lock(mutex_);
    for (const auto& [key, segments] : streams_) keys.push_back(key);
    return keys;
  }

 private:
  using Segments = std::map<uint64_t, Segment>;  // By number.

  fs::path FolderOf(const StreamKey& key) const {
    return directory_ /
           absl::StrFormat("%s.%d.%s", key.stream, key.generation, key.model);
  }

  Segments SegmentsOf(const StreamKey& key) {
    const MutexLock lock(mutex_);
    const auto found = streams_.find(key);
    return found == streams_.end() ? Segments() : found->second;
  }

  void Load(const StreamKey& key) {
    for (const fs::path& path : EntriesOf(FolderOf(key))) {
      std::optional<Segment> segment = Segment::Named(path);
      std::error_code error;
      const uintmax_t bytes = fs::file_size(path, error);
      if (!segment || error) continue;
      segment->bytes = static_cast<int64_t>(bytes);
      last_number_ = std::max(last_number_, segment->number);
      if (!segment->is_finished) {
        FindTimes(path, *segment);
        // Nothing is appended behind a tail that may be torn.
        Finish(key, *segment);
        continue;
      }
      const MutexLock lock(mutex_);
      streams_[key][segment->number] = *segment;
    }
  }

  static void FindTimes(const fs::path& path, Segment& segment) {
    bool is_whole = true;
    const absl::Status status =
        SegmentFile(path, SegmentFile::Mode::kRead)
            .Read(segment.bytes, {}, [&](absl::string_view packed) {
              const auto header = BlockHeader::Parse(packed);
              if (header.ok()) segment.Cover(header->summary);
              is_whole &= header.ok();
              return absl::OkStatus();
            });
    // What cannot be read is at most as new as this start. A query for that
    // time then learns of the damage.
    const int64_t now = UnixNanos();
    if (!status.ok() || !is_whole || segment.bytes == 0)
      segment.Cover({.first_time = now, .last_time = now});
  }

  void Finish(const StreamKey& key, const Segment& segment) {
    Segment finished = segment;
    finished.is_finished = true;
    std::error_code error;
    const MutexLock lock(mutex_);
    fs::rename(FolderOf(key) / segment.FileName(),
               FolderOf(key) / finished.FileName(), error);
    streams_[key][segment.number] = error ? segment : finished;
    open_.erase(key);
  }

  Segment SegmentToExtend(const StreamKey& key, const StreamBounds& bounds) {
    if (const std::optional<Segment> segment = OpenSegmentOf(key)) {
      const std::chrono::nanoseconds age(UnixNanos() - segment->first_time);
      if (age < bounds.max_age / kSegmentsInBound &&
          segment->bytes <
              std::min(kLargestSegment, bounds.max_bytes / kSegmentsInBound))
        return *segment;
      Finish(key, *segment);
    }
    open_[key] = ++last_number_;
    return {.number = last_number_};
  }

  std::optional<Segment> OpenSegmentOf(const StreamKey& key) {
    const MutexLock lock(mutex_);
    const auto stream = streams_.find(key);
    if (stream == streams_.end() || !open_.contains(key)) return std::nullopt;
    const auto segment = stream->second.find(open_.at(key));
    if (segment == stream->second.end()) return std::nullopt;
    return segment->second;
  }

  absl::Status CreateFolder(const StreamKey& key) const {
    for (const fs::path& folder : {directory_, FolderOf(key)}) {
      std::error_code error;
      if (fs::create_directory(folder, error)) {
        fs::permissions(folder, fs::perms::owner_all, error);
        SyncDirectory(folder.parent_path());
      } else if (error) {
        return absl::ErrnoToStatus(error.value(),
                                   "cannot create " + Quote(folder.string()));
      }
    }
    return absl::OkStatus();
  }

  // The log stops well before an upload, or any other change, would be refused.
  absl::Status CheckRoom(int64_t bytes) const {
    constexpr uintmax_t kLargestMargin = 1 << 30;
    std::error_code error;
    const fs::space_info disk = fs::space(directory_.parent_path(), error);
    const auto margin =
        static_cast<int64_t>(std::min(disk.capacity / 4, kLargestMargin));
    if (error || disk.capacity == 0 ||
        std::cmp_greater_equal(disk.available, bytes + margin))
      return absl::OkStatus();
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the data directory's disk has %s free, and the experience log leaves "
        "%s for models; free space, or lower record-max-bytes",
        FormatBytes(static_cast<int64_t>(disk.available)),
        FormatBytes(margin)));
  }

  const fs::path directory_;

  // Only the writing thread uses these two.
  uint64_t last_number_ = 0;
  std::map<StreamKey, uint64_t> open_;  // The segments that it is writing.

  Mutex mutex_;
  std::map<StreamKey, Segments> streams_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::unique_ptr<SegmentStore> NewDiskSegments(const std::string& directory) {
  return std::make_unique<DiskSegments>(directory);
}

}  // namespace reflexd
