#include "tests/core/formats/rltools_file.h"

#include <archive.h>
#include <archive_entry.h>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "core/base/file.h"
#include "tests/support/testing.h"

namespace reflexd {
namespace {

void WriteAttribute(hid_t group, const std::string& name,
                    const std::string& text, bool fixed_ascii) {
  const hid_t type = H5Tcopy(H5T_C_S1);
  H5Tset_size(type, fixed_ascii ? text.size() + 3 : H5T_VARIABLE);
  H5Tset_cset(type, fixed_ascii ? H5T_CSET_ASCII : H5T_CSET_UTF8);
  const hid_t space = H5Screate(H5S_SCALAR);
  const hid_t attribute =
      H5Acreate2(group, name.c_str(), type, space, H5P_DEFAULT, H5P_DEFAULT);
  const std::string padded = text + std::string(3, '\0');
  const char* pointer = padded.c_str();
  H5Awrite(attribute, type,
           fixed_ascii ? static_cast<const void*>(pointer) : &pointer);
  for (const hid_t id : {attribute, space, type}) H5Idec_ref(id);
}

template <typename T>
std::string Bytes(const Tensor& tensor) {
  const std::vector<T> values(tensor.values.begin(), tensor.values.end());
  return {reinterpret_cast<const char*>(values.data()),
          values.size() * sizeof(T)};
}

}  // namespace

RltoolsFile::RltoolsFile(const Graph& graph) {
  groups["/actor"]["type"] = "sequential";
  std::string path;
  int layers = 0;
  int states = 0;
  for (const Node& node : graph.nodes()) {
    const std::string type(node.layer->type());
    if (type == "activation") {
      const auto name =
          std::get<std::string>(node.layer->options()["function"]);
      groups[path]["activation_function"] =
          name == "gelu_rltools" ? "GELU" : absl::AsciiStrToUpper(name);
      continue;
    }
    path = absl::StrCat("/actor/layers/", layers++);
    auto& attributes = groups[path];
    if (type == "bound") continue;
    attributes["type"] = type == "combination" ? "dense" : type;
    if (type == "combination") attributes["activation_function"] = "IDENTITY";
    for (const Parameter& parameter : node.parameters) {
      std::string name = parameter.name;
      if (absl::StartsWith(name, "bias")) name.insert(4, "es");
      datasets[absl::StrCat(path, "/", name, "/parameters")] =
          *parameter.tensor;
    }
    if (type == "gru") {
      datasets[path + "/initial_hidden_state/parameters"] =
          *graph.states()[states++].initial;
    }
  }
  Random random(7);
  const std::vector<Tensor> inputs = RandomInputs(graph, 8, 3, random);
  datasets["/example/input"] = inputs[0];
  datasets["/example/output"] = RunReference(graph, inputs)[0];
}

void RltoolsFile::Move(const std::string& from, const std::string& to) {
  const auto move = [&](auto& entries) {
    for (auto& [path, value] : std::exchange(entries, {})) {
      if (!absl::StartsWith(path + "/", from + "/")) {
        entries[path] = value;
      } else if (!to.empty()) {
        entries[to + path.substr(from.size())] = value;
      }
    }
  };
  move(groups);
  move(datasets);
}

std::string RltoolsFile::Hdf5(const std::function<void(hid_t)>& edit) const {
  const TempDir dir;
  const std::string name = dir.path() + "/model.h5";
  const hid_t file =
      H5Fcreate(name.c_str(), H5F_ACC_EXCL, H5P_DEFAULT, H5P_DEFAULT);
  const hid_t links = H5Pcreate(H5P_LINK_CREATE);
  H5Pset_create_intermediate_group(links, 1);
  for (const auto& [path, attributes] : groups) {
    const hid_t group =
        H5Gcreate2(file, path.c_str(), links, H5P_DEFAULT, H5P_DEFAULT);
    for (const auto& [key, text] : attributes)
      WriteAttribute(group, key, text, fixed_ascii_attributes);
    H5Gclose(group);
  }
  for (const auto& [path, tensor] : datasets) {
    const std::vector<hsize_t> shape(tensor.shape.begin(), tensor.shape.end());
    const hid_t space =
        H5Screate_simple(static_cast<int>(shape.size()), shape.data(), nullptr);
    const hid_t dataset = H5Dcreate2(file, path.c_str(),
                                     float64 ? H5T_IEEE_F64LE : H5T_IEEE_F32LE,
                                     space, links, H5P_DEFAULT, H5P_DEFAULT);
    H5Dwrite(dataset, H5T_NATIVE_FLOAT, H5S_ALL, H5S_ALL, H5P_DEFAULT,
             tensor.values.data());
    H5Dclose(dataset);
    H5Sclose(space);
  }
  if (edit) edit(file);
  H5Pclose(links);
  H5Fclose(file);
  return Must(ReadFile(name, kMaxCheckpointBytes));
}

std::string RltoolsFile::Tar(const std::string& prefix,
                             const char* symlink) const {
  std::string bytes(1 << 20, 0);
  size_t used = 0;
  archive* writer = archive_write_new();
  archive_write_set_format_ustar(writer);
  archive_write_set_bytes_in_last_block(writer, 1);
  archive_write_open_memory(writer, bytes.data(), bytes.size(), &used);
  const auto add = [&](const std::string& path, const std::string& contents,
                       const char* target = nullptr) {
    archive_entry* entry = archive_entry_new();
    archive_entry_set_pathname(entry, (prefix + path.substr(1)).c_str());
    archive_entry_set_filetype(entry, target != nullptr ? AE_IFLNK : AE_IFREG);
    archive_entry_set_symlink(entry, target);
    archive_entry_set_size(entry, std::ssize(contents));
    archive_write_header(writer, entry);
    archive_write_data(writer, contents.data(), contents.size());
    archive_entry_free(entry);
  };
  for (const auto& [path, tensor] : datasets) {
    std::string meta =
        absl::StrCat("type: tensor\ndtype: float", float64 ? 64 : 32,
                     "\nnum_dims: ", tensor.shape.size(), "\n");
    for (size_t i = 0; i < tensor.shape.size(); ++i)
      absl::StrAppend(&meta, "dim_", i, ": ", tensor.shape[i], "\n");
    add(path + "/meta", meta);
    add(path + "/data", float64 ? Bytes<double>(tensor) : Bytes<float>(tensor));
  }
  for (const auto& [path, attributes] : groups) {
    std::string meta;
    for (const auto& [key, text] : attributes)
      absl::StrAppend(&meta, key, ": ", text, "\n");
    if (!meta.empty()) add(path + "/meta", meta);
  }
  if (symlink != nullptr) add(symlink, "", "elsewhere");
  archive_write_free(writer);
  bytes.resize(used);
  return bytes;
}

std::string Mutate(std::string bytes, Random& random) {
  const auto anywhere = [&] { return random.Below(std::ssize(bytes)); };
  if (random.Below(10) == 0) return bytes.substr(0, anywhere());
  for (int64_t left = 1 + random.Below(4); left > 0; --left) {
    int64_t at = anywhere();
    // Archives are mostly padding.
    for (int tries = 0; tries < 8 && bytes[at] == 0; ++tries) at = anywhere();
    const char choices[] = {
        static_cast<char>(random.Next()), bytes[anywhere()],
        static_cast<char>(bytes[at] ^ 1 << random.Below(8))};
    bytes[at] = choices[random.Below(3)];
  }
  return bytes;
}

}  // namespace reflexd
