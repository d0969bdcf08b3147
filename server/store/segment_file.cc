#include "server/store/segment_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <tuple>

#include "core/base/give_way.h"
#include "core/base/status.h"

namespace reflexd {
namespace {

absl::Status SegmentError(int number) {
  const bool is_full = number == ENOSPC || number == EDQUOT || number == EFBIG;
  return {is_full            ? absl::StatusCode::kResourceExhausted
          : number == ENOENT ? absl::StatusCode::kNotFound
                             : absl::StatusCode::kInternal,
          "a segment of the experience log: " +
              std::generic_category().message(number)};
}

int FlagsFor(SegmentFile::Mode mode) {
  if (mode == SegmentFile::Mode::kRead) return O_RDONLY;
  return mode == SegmentFile::Mode::kAppend ? O_WRONLY
                                            : O_WRONLY | O_CREAT | O_TRUNC;
}

absl::Status WriteBlocks(int file, int64_t offset,
                         absl::Span<const PackedBlock> blocks) {
  for (const PackedBlock& block : blocks) {
    for (absl::string_view left = block.bytes; !left.empty();) {
      const ssize_t written = pwrite(file, left.data(), left.size(), offset);
      if (written < 0 && errno == EINTR) continue;
      if (written < 0) return SegmentError(errno);
      left.remove_prefix(written);
      offset += written;
    }
    GiveWay();
  }
  return fdatasync(file) == 0 ? absl::OkStatus() : SegmentError(errno);
}

}  // namespace

SegmentFile::SegmentFile(const std::filesystem::path& path, Mode mode)
    : file_(open(path.c_str(), FlagsFor(mode) | O_CLOEXEC, 0600)),
      status_(file_ < 0 ? SegmentError(errno) : absl::OkStatus()) {}

SegmentFile::~SegmentFile() {
  if (file_ >= 0) close(file_);
}

absl::Status SegmentFile::Append(int64_t offset,
                                 absl::Span<const PackedBlock> blocks) {
  RETURN_IF_ERROR(status_);
  absl::Status status = WriteBlocks(file_, offset, blocks);
  if (!status.ok()) std::ignore = ftruncate(file_, offset);
  return status;
}

absl::StatusOr<std::string> SegmentFile::BytesAt(int64_t offset,
                                                 size_t size) const {
  std::string bytes(size, '\0');
  size_t filled = 0;
  while (filled < size) {
    const ssize_t count = pread(file_, bytes.data() + filled, size - filled,
                                offset + static_cast<int64_t>(filled));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return SegmentError(errno);
    if (count == 0) break;
    filled += count;
  }
  bytes.resize(filled);
  return bytes;
}

absl::StatusOr<int64_t> SegmentFile::FindHeader(int64_t offset,
                                                int64_t size) const {
  constexpr int64_t kStretch = 1 << 20;
  for (; offset < size; offset += kStretch) {
    ASSIGN_OR_RETURN(const std::string bytes,
                     BytesAt(offset, kStretch + BlockHeader::kBytes));
    for (size_t at = bytes.find("RXB"); at != std::string::npos;
         at = bytes.find("RXB", at + 1)) {
      if (BlockHeader::Parse(absl::string_view(bytes).substr(at)).ok())
        return offset + static_cast<int64_t>(at);
    }
  }
  return size;
}

absl::Status SegmentFile::Read(int64_t size, const BlockQuery& query,
                               const SegmentStore::Visitor& visit) const {
  RETURN_IF_ERROR(status_);
  // One read brings a header and, usually, all of its keys.
  constexpr size_t kLookAhead = 512;
  for (int64_t offset = 0; offset < size;) {
    ASSIGN_OR_RETURN(std::string bytes, BytesAt(offset, kLookAhead));
    absl::StatusOr<BlockHeader> header = BlockHeader::Parse(bytes);
    if (absl::IsFailedPrecondition(header.status())) return header.status();
    if (!header.ok() || std::cmp_greater(header->block_bytes, size - offset)) {
      RETURN_IF_ERROR(visit(""));
      ASSIGN_OR_RETURN(offset, FindHeader(offset + 1, size));
      continue;
    }
    BlockSummary& summary = header->summary;
    if (!query.keys.empty() &&
        query.Overlaps(summary.first_time, summary.last_time)) {
      const size_t key_bytes = header->key_count * sizeof(uint32_t);
      if (bytes.size() < BlockHeader::kBytes + key_bytes) {
        ASSIGN_OR_RETURN(bytes,
                         BytesAt(offset, BlockHeader::kBytes + key_bytes));
        bytes.resize(BlockHeader::kBytes + key_bytes);
      }
      summary.keys.resize(header->key_count);
      std::copy_n(bytes.data() + BlockHeader::kBytes, key_bytes,
                  reinterpret_cast<char*>(summary.keys.data()));
    }
    if (query.Selects(summary)) {
      ASSIGN_OR_RETURN(bytes, BytesAt(offset, header->block_bytes));
      RETURN_IF_ERROR(visit(bytes));
    }
    offset += static_cast<int64_t>(header->block_bytes);
    GiveWay();
  }
  return absl::OkStatus();
}

}  // namespace reflexd
