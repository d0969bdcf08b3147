#include "server/store/log_block.h"

#include <xxhash.h>
#include <zstd.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>

#include "core/base/give_way.h"
#include "core/base/status.h"

namespace reflexd {
namespace {

constexpr std::array<char, 3> kBlockMagic = {'R', 'X', 'B'};
constexpr uint8_t kBlockLayout = 1;
constexpr int kUsualLevel = 1;
constexpr int kQuickLevel = -4;

// A later layout keeps its size and its checksum's place, so that this release
// can tell it from damage.
struct StoredHeader {
  std::array<char, 3> magic = kBlockMagic;
  uint8_t layout = kBlockLayout;
  uint32_t format = 0;
  int64_t first_time = 0;
  int64_t last_time = 0;
  uint32_t records = 0;
  uint32_t keys = 0;
  uint32_t record_bytes = 0;
  uint32_t frame_bytes = 0;
  uint64_t body_checksum = 0;
  uint64_t checksum = 0;

  uint64_t Checksum() const {
    return XXH3_64bits(this, offsetof(StoredHeader, checksum));
  }
};
static_assert(sizeof(StoredHeader) == BlockHeader::kBytes);

absl::Status DamagedBlock() {
  return absl::DataLossError("a block of the experience log is damaged");
}

absl::StatusOr<StoredHeader> ReadStoredHeader(absl::string_view bytes) {
  StoredHeader header;
  if (bytes.size() < sizeof(header)) return DamagedBlock();
  std::memcpy(static_cast<void*>(&header), bytes.data(), sizeof(header));
  if (header.magic != kBlockMagic || header.checksum != header.Checksum())
    return DamagedBlock();
  if (header.layout > kBlockLayout) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the experience log has blocks of layout %d, and this server knows up "
        "to %d; upgrade it",
        header.layout, kBlockLayout));
  }
  if (header.record_bytes > kMaxBlockBytes || header.keys > kMaxBlockBytes / 4)
    return DamagedBlock();
  return header;
}

// Whether a sample's bytes are about as varied as random ones, as the low bytes
// of measurements are. Zstandard takes ten times as long to find that out.
bool IsNoise(absl::string_view bytes) {
  constexpr size_t kSamples = 512;
  if (bytes.size() < 4 * kSamples) return false;
  const size_t stride = (bytes.size() / kSamples - 1) | 1;
  std::array<uint16_t, 256> counts{};
  size_t equal_pairs = 0;
  for (size_t i = 0; i < kSamples; ++i)
    equal_pairs += counts[static_cast<uint8_t>(bytes[i * stride])]++;
  constexpr size_t kPairsInNoise = kSamples * kSamples / 2 / counts.size();
  return equal_pairs < 2 * kPairsInNoise;
}

BlockSummary SummaryOf(const StoredHeader& header) {
  return {header.format, header.first_time, header.last_time, header.records};
}

}  // namespace

absl::Status CheckRecordFormat(const BlockSummary& summary, uint32_t newest,
                               absl::string_view what) {
  if (summary.format <= newest) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrFormat(
      "the experience log has %s of format %d, and this server knows up to %d; "
      "upgrade it",
      what, summary.format, newest));
}

bool BlockQuery::Selects(const BlockSummary& summary) const {
  const auto is_wanted = [this](uint32_t key) {
    return std::ranges::binary_search(keys, key);
  };
  return Overlaps(summary.first_time, summary.last_time) &&
         (keys.empty() || std::ranges::any_of(summary.keys, is_wanted));
}

BlockPacker::BlockPacker() : context_(ZSTD_createCCtx(), ZSTD_freeCCtx) {
  // Short matches among floats are mostly chance. Passing over them takes less
  // than half of the time, and leaves a smaller block.
  ZSTD_CCtx_setParameter(context_.get(), ZSTD_c_minMatch, 7);
  ZSTD_CCtx_setParameter(context_.get(), ZSTD_c_hashLog, 8);
}

absl::StatusOr<PackedBlock> BlockPacker::Pack(const LogBlock& block,
                                              Effort effort) {
  if (std::ssize(block.bytes) > kMaxBlockBytes)
    return absl::ResourceExhaustedError("a block is over 1 GiB");
  const BlockSummary& summary = block.summary;
  constexpr size_t kBytesPerBreak = 128;
  const size_t key_bytes = summary.keys.size() * sizeof(uint32_t);
  const size_t frame_start = sizeof(StoredHeader) + key_bytes;
  const size_t room = frame_start + ZSTD_compressBound(block.bytes.size()) +
                      block.breaks.size() * kBytesPerBreak;
  if (buffer_.size() < room) buffer_.resize(room);
  std::copy_n(reinterpret_cast<const char*>(summary.keys.data()), key_bytes,
              buffer_.data() + sizeof(StoredHeader));

  const int level = effort == Effort::kUsual ? kUsualLevel : kQuickLevel;
  size_t end = frame_start;
  for (size_t i = 0, start = 0; i <= block.breaks.size(); ++i) {
    const size_t stop =
        i == block.breaks.size() ? block.bytes.size() : block.breaks[i];
    const absl::string_view part(block.bytes.data() + start, stop - start);
    ZSTD_CCtx_reset(context_.get(), ZSTD_reset_session_only);
    ZSTD_CCtx_setParameter(context_.get(), ZSTD_c_compressionLevel,
                           IsNoise(part) ? ZSTD_minCLevel() : level);
    const size_t size =
        ZSTD_compress2(context_.get(), buffer_.data() + end,
                       buffer_.size() - end, part.data(), part.size());
    if (ZSTD_isError(size) != 0) {
      return absl::InternalError(
          absl::StrFormat("cannot compress: %s", ZSTD_getErrorName(size)));
    }
    end += size;
    start = stop;
    GiveWay();
  }

  StoredHeader header{
      .format = summary.format,
      .first_time = summary.first_time,
      .last_time = summary.last_time,
      .records = summary.records,
      .keys = static_cast<uint32_t>(summary.keys.size()),
      .record_bytes = static_cast<uint32_t>(block.bytes.size()),
      .frame_bytes = static_cast<uint32_t>(end - frame_start),
      .body_checksum =
          XXH3_64bits(buffer_.data() + sizeof(header), end - sizeof(header))};
  header.checksum = header.Checksum();
  std::memcpy(buffer_.data(), &header, sizeof(header));
  PackedBlock packed{summary, buffer_.substr(0, end), ++packed_,
                     block.bytes.size()};
  constexpr size_t kLargestKeptBuffer = 8 << 20;
  if (buffer_.size() > kLargestKeptBuffer) std::string().swap(buffer_);
  return packed;
}

absl::StatusOr<BlockHeader> BlockHeader::Parse(absl::string_view bytes) {
  ASSIGN_OR_RETURN(const StoredHeader header, ReadStoredHeader(bytes));
  return BlockHeader{
      SummaryOf(header), header.keys,
      kBytes + header.keys * sizeof(uint32_t) + header.frame_bytes};
}

absl::StatusOr<LogBlock> UnpackBlock(absl::string_view packed) {
  ASSIGN_OR_RETURN(const StoredHeader header, ReadStoredHeader(packed));
  packed.remove_prefix(sizeof(header));
  const size_t key_bytes = header.keys * sizeof(uint32_t);
  if (packed.size() != key_bytes + header.frame_bytes ||
      XXH3_64bits(packed.data(), packed.size()) != header.body_checksum)
    return DamagedBlock();
  LogBlock block{SummaryOf(header), std::string(header.record_bytes, '\0')};
  block.summary.keys.resize(header.keys);
  std::copy_n(packed.data(), key_bytes,
              reinterpret_cast<char*>(block.summary.keys.data()));
  if (ZSTD_decompress(block.bytes.data(), block.bytes.size(),
                      packed.data() + key_bytes,
                      header.frame_bytes) != block.bytes.size())
    return DamagedBlock();
  return block;
}

}  // namespace reflexd
