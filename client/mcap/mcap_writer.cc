#include "client/mcap/mcap_writer.h"

#include <bit>
#include <concepts>

namespace reflexd::mcap {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr absl::string_view kMagic = "\x89MCAP0\r\n";
constexpr size_t kChunkBytes = size_t{1} << 20;
constexpr uint16_t kSchemaId = 1;
// The format lets a checksum be 0, for none.
constexpr uint32_t kNoChecksum = 0;
constexpr absl::string_view kNoCompression;

enum Opcode : uint8_t {
  kHeader = 0x01,
  kFooter = 0x02,
  kSchema = 0x03,
  kChannel = 0x04,
  kMessage = 0x05,
  kChunk = 0x06,
  kMessageIndex = 0x07,
  kChunkIndex = 0x08,
  kStatistics = 0x0b,
  kMetadata = 0x0c,
  kMetadataIndex = 0x0d,
  kSummaryOffset = 0x0e,
  kDataEnd = 0x0f,
};

// Bytes that follow as they are, without their length.
struct Raw {
  absl::string_view bytes;
};

void Put(std::string& out, std::unsigned_integral auto number) {
  out.append(reinterpret_cast<const char*>(&number), sizeof number);
}

void Put(std::string& out, Raw raw) {
  out.append(raw.bytes.data(), raw.bytes.size());
}

// Strings, arrays and maps are all led by their length in bytes.
void Put(std::string& out, absl::string_view bytes) {
  Put(out, static_cast<uint32_t>(bytes.size()));
  Put(out, Raw{bytes});
}

std::string Pack(const auto&... fields) {
  std::string out;
  (Put(out, fields), ...);
  return out;
}

std::string Record(Opcode opcode, const auto&... fields) {
  const std::string body = Pack(fields...);
  return Pack(uint8_t{opcode}, uint64_t{body.size()}, Raw{body});
}

std::string Pairs(const Writer::Labels& labels) {
  std::string pairs;
  for (const auto& [key, value] : labels) pairs += Pack(key, value);
  return pairs;
}

uint16_t ChannelId(size_t channel) {
  return static_cast<uint16_t>(channel + 1);
}

}  // namespace

Writer::Writer(absl::string_view type, absl::string_view descriptors)
    : file_(kMagic) {
  file_ += Record(kHeader, /*profile=*/"", /*library=*/"reflexd");
  summary_[kSchema] = Record(kSchema, kSchemaId, type, "protobuf", descriptors);
  file_ += summary_[kSchema];
}

void Writer::AddMetadata(absl::string_view name, const Labels& labels) {
  const std::string record = Record(kMetadata, name, Pairs(labels));
  summary_[kMetadataIndex] += Record(kMetadataIndex, uint64_t{file_.size()},
                                     uint64_t{record.size()}, name);
  file_ += record;
  ++metadata_records_;
}

void Writer::AddChannel(absl::string_view topic, const Labels& labels) {
  const std::string record =
      Record(kChannel, ChannelId(channel_messages_.size()), kSchemaId, topic,
             "protobuf", Pairs(labels));
  file_ += record;
  summary_[kChannel] += record;
  channel_messages_.push_back(0);
}

void Writer::AddMessage(size_t channel, uint64_t time,
                        absl::string_view message) {
  const uint16_t id = ChannelId(channel);
  const auto sequence = static_cast<uint32_t>(channel_messages_[channel]++);
  message_indexes_[id] += Pack(time, uint64_t{chunk_.size()});
  chunk_ += Record(kMessage, id, sequence, /*log_time=*/time,
                   /*publish_time=*/time, Raw{message});
  all_.Add(time);
  in_chunk_.Add(time);
  if (chunk_.size() >= kChunkBytes) FinishChunk();
}

void Writer::FinishChunk() {
  if (chunk_.empty()) return;
  const uint64_t start = file_.size();
  const uint64_t size = chunk_.size();
  file_ += Record(kChunk, in_chunk_.first_time, in_chunk_.last_time, size,
                  kNoChecksum, kNoCompression, size, Raw{chunk_});
  const uint64_t end = file_.size();
  std::string index_places;
  for (const auto& [id, index] : message_indexes_) {
    index_places += Pack(id, uint64_t{file_.size()});
    file_ += Record(kMessageIndex, id, index);
  }
  summary_[kChunkIndex] +=
      Record(kChunkIndex, in_chunk_.first_time, in_chunk_.last_time, start,
             end - start, index_places, uint64_t{file_.size() - end},
             kNoCompression, size, size);
  ++chunks_;
  chunk_.clear();
  in_chunk_ = {};
  message_indexes_.clear();
}

std::string Writer::StatisticsRecord() const {
  std::string counts;
  for (size_t channel = 0; channel < channel_messages_.size(); ++channel)
    counts += Pack(ChannelId(channel), channel_messages_[channel]);
  return Record(kStatistics, all_.messages, /*schemas=*/uint16_t{1},
                static_cast<uint32_t>(channel_messages_.size()),
                /*attachments=*/uint32_t{0}, metadata_records_, chunks_,
                all_.first_time, all_.last_time, counts);
}

std::string Writer::Finish() && {
  FinishChunk();
  file_ += Record(kDataEnd, kNoChecksum);
  summary_[kStatistics] = StatisticsRecord();

  const uint64_t summary_start = file_.size();
  std::string offsets;
  for (const auto& [opcode, records] : summary_) {
    offsets += Record(kSummaryOffset, opcode, uint64_t{file_.size()},
                      uint64_t{records.size()});
    file_ += records;
  }
  const uint64_t offsets_start = file_.size();
  file_ += offsets;
  file_ += Record(kFooter, summary_start, offsets_start, kNoChecksum);
  Put(file_, Raw{kMagic});
  return std::move(file_);
}

}  // namespace reflexd::mcap
