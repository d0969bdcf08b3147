// RLtools' load() finds each parameter by its path, so a model that came from
// RLtools gets its nesting back, from the names of its layers.

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/base/mutex.h"
#include "core/base/text.h"
#include "core/exports/example.h"
#include "core/exports/hdf5_file.h"
#include "core/exports/rltools_modules.h"
#include "core/exports/writers.h"
#include "core/formats/interface.h"
#include "core/formats/rltools.h"
#include "core/layers/standardize.h"

namespace reflexd::exports {
namespace {

using Chain = absl::Span<const Module>;

// A checkpoint before it is a file, which the import can read too.
class Contents final : public Tree {
 public:
  std::map<std::string, std::string>& AddGroup(const std::string& path) {
    Link(path);
    return groups_[path].attributes;
  }
  void AddDataset(const std::string& path,
                  std::shared_ptr<const Tensor> tensor) {
    Link(path);
    datasets_[path] = std::move(tensor);
  }

  absl::StatusOr<Group> ReadGroup(const std::string& path) override {
    if (!groups_.contains(path)) return Invalid("no group %s", Quote(path));
    return groups_.at(path);
  }
  absl::StatusOr<Tensor> ReadDataset(const std::string& path) override {
    if (!datasets_.contains(path)) return Invalid("no dataset %s", Quote(path));
    return *datasets_.at(path);
  }

  absl::StatusOr<std::string> Hdf5() const {
    static auto& library = *new Mutex;  // Guards the exports' use of HDF5.
    const MutexLock lock(library);
    hdf5::Writer writer;
    for (const auto& [path, group] : groups_) {
      if (path.empty()) continue;
      const hdf5::Id id = writer.Group(path);
      for (const auto& [name, text] : group.attributes) {
        writer.Attribute(id, name, text);
      }
    }
    for (const auto& [path, tensor] : datasets_) {
      const std::vector<hsize_t> shape(tensor->shape.begin(),
                                       tensor->shape.end());
      const float* values = tensor->values.data();
      if (!path.ends_with("/age/value")) {
        writer.Tensor(path, H5T_NATIVE_FLOAT, shape, values);
        continue;
      }
      const hdf5::Id age =
          writer.Dataset(path, H5T_NATIVE_FLOAT, shape, values);
      writer.Attribute(age, "type", "matrix");
      writer.Attribute(age, "rows", "1");
      writer.Attribute(age, "cols", "1");
    }
    return writer.Finish();
  }

 private:
  void Link(const std::string& path) {
    if (path.empty()) return;
    const size_t slash = path.rfind('/');
    groups_[path.substr(0, slash)].children.insert(path.substr(slash + 1));
    Link(path.substr(0, slash));
  }

  std::map<std::string, Group> groups_;
  std::map<std::string, std::shared_ptr<const Tensor>> datasets_;
};

// The import's name for a child of the group that it named `origin`.
std::string ChildOf(const std::string& origin, absl::string_view child) {
  return origin == "actor" ? std::string(child)
                           : absl::StrCat(origin, "/", child);
}

bool IsUnder(const Module& module, const std::string& origin) {
  return module.origin == origin || module.origin.starts_with(origin + "/");
}

// The layers of a sequential: those that their names give, or else one each.
std::vector<Chain> SequentialLayers(Chain chain, const std::string& origin) {
  std::vector<Chain> layers;
  while (!chain.empty()) {
    const std::string layer =
        ChildOf(origin, absl::StrCat("layers/", layers.size()));
    size_t count = 1;
    while (count < chain.size() && IsUnder(chain[0], layer) &&
           IsUnder(chain[count], layer)) {
      ++count;
    }
    layers.push_back(chain.first(count));
    chain.remove_prefix(count);
  }
  return layers;
}

bool WasMlp(Chain chain, const std::string& origin) {
  return chain.front().origin == ChildOf(origin, "input_layer") &&
         chain.back().origin == ChildOf(origin, "output_layer") &&
         std::ranges::count(chain, "dense", &Module::type) == std::ssize(chain);
}

class Arranger {
 public:
  explicit Arranger(Contents& contents) : contents_(contents) {}

  // `origin` is what the import would have named the group at `path`.
  void Place(Chain chain, const std::string& origin, const std::string& path) {
    const Module& first = chain.front();
    if (first.type == "parallel" &&
        !IsUnder(first, ChildOf(origin, "layers/0"))) {
      PlaceModule(first, path);
      if (chain.size() == 1) return;
      return Place(chain.subspan(1), ChildOf(origin, "head"), path + "/head");
    }
    // RLtools' multi-agent actors are the wrapper itself, with nothing around.
    const bool lone_wrapper = first.type == "multi_agent_wrapper" &&
                              !IsUnder(first, ChildOf(origin, "layers/0"));
    if (chain.size() == 1 && (first.origin == origin || lone_wrapper)) {
      return PlaceModule(first, path);
    }
    if (WasMlp(chain, origin)) return PlaceMlp(chain, path);
    contents_.AddGroup(path)["type"] = "sequential";
    int number = 0;
    for (const Chain layer : SequentialLayers(chain, origin)) {
      const std::string child = absl::StrCat("layers/", number++);
      const std::string name = ChildOf(origin, child);
      Place(layer, IsUnder(layer[0], name) ? name : layer[0].origin,
            absl::StrCat(path, "/", child));
    }
  }

  // Where the last mlp is, and the length of its output.
  const std::string& mlp() const { return mlp_; }
  int64_t mlp_outputs() const { return mlp_outputs_; }

 private:
  void PlaceMlp(Chain chain, const std::string& path) {
    contents_.AddGroup(path) = {{"type", "mlp"},
                                {"num_layers", absl::StrCat(chain.size())}};
    contents_.AddGroup(path + "/hidden_layers");
    PlaceModule(chain.front(), path + "/input_layer");
    for (size_t i = 1; i + 1 < chain.size(); ++i) {
      PlaceModule(chain[i], absl::StrCat(path, "/hidden_layers/", i - 1));
    }
    PlaceModule(chain.back(), path + "/output_layer");
    mlp_ = path;
    mlp_outputs_ = chain.back().datasets.at("weights/parameters")->shape[0];
  }

  void PlaceModule(const Module& module, const std::string& path) {
    auto& attributes = contents_.AddGroup(path) = module.attributes;
    // RLtools writes no type for these two.
    if (!module.type.empty() && module.type != "multi_agent_wrapper") {
      attributes["type"] = module.type;
    }
    for (const auto& [name, tensor] : module.datasets) {
      contents_.AddDataset(absl::StrCat(path, "/", name), tensor);
    }
    for (const auto& [name, part] : module.parts) {
      std::string child = name;
      // The older names of a parallel model's two branches.
      const char* older = name == "branch_0" ? "pipeline_a" : "pipeline_b";
      if (module.type == "parallel" && module.parts.size() == 2 &&
          IsUnder(module.parts.at("branch_0")[0],
                  ChildOf(module.origin, "pipeline_a"))) {
        child = older;
      }
      std::string origin = ChildOf(module.origin, child);
      if (module.type == "resnet_block") {
        origin = part[0].origin;
      } else if (module.type == "multi_agent_wrapper" &&
                 !IsUnder(part[0], origin)) {
        origin = ChildOf(module.origin, "content");  // See the import.
      }
      Place(part, origin, absl::StrCat(path, "/", child));
    }
  }

  Contents& contents_;
  std::string mlp_;
  int64_t mlp_outputs_ = 0;
};

void AddActor(const Graph& graph, const Modules& modules, Contents& contents) {
  Arranger arranger(contents);
  arranger.Place(modules.chain, "actor", "/actor");
  Tensor log_std{{arranger.mlp_outputs()}};
  for (const auto& [key, text] : graph.metadata()) {
    if (key == "checkpoint_name" || key == "meta") {
      contents.AddGroup("/actor")[key] = text;
    }
    // RLtools' ports have no names of their own.
    if (graph.inputs().size() == 1 &&
        key == Interface::kElementsKey + graph.inputs()[0].name)
      contents.AddGroup("/actor")[kInputNamesKey] = text;
    if (key == Interface::kElementsKey + graph.outputs()[0].name)
      contents.AddGroup("/actor")[kOutputNamesKey] = text;
    if (key != kLogStdKey) continue;
    bool numbers = true;
    for (const absl::string_view word : absl::StrSplit(text, ',')) {
      numbers &= absl::SimpleAtof(word, &log_std.values.emplace_back());
    }
    if (!numbers || std::ssize(log_std.values) != arranger.mlp_outputs())
      continue;
    contents.AddDataset(arranger.mlp() + "/log_std/parameters",
                        std::make_shared<const Tensor>(log_std));
  }
}

// Under the paths that RLtools had until April 2026, and those since.
void AddExample(Example example, const Modules& modules, Contents& contents) {
  const auto add = [&](const char* side, size_t number, Tensor& tensor) {
    const auto shared = std::make_shared<const Tensor>(std::move(tensor));
    contents.AddDataset(absl::StrCat("/example/", side, "s/", number), shared);
    if (modules.inputs.size() > 1) return;
    contents.AddDataset(absl::StrCat("/example/", side), shared);
  };
  for (size_t i = 0; i < modules.inputs.size(); ++i) {
    add("input", i, example.inputs[modules.inputs[i]]);
  }
  add("output", 0, example.outputs[0]);
}

// Imports the contents, which also replays their example.
absl::Status CheckImport(const Graph& graph, const Modules& modules,
                         Contents& contents) {
  const auto imported = ReadRltools(contents, Format::kRltoolsHdf5, {});
  if (!imported.ok()) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "RLtools cannot hold this model, whose file would not import again: %s",
        imported.status().message()));
  }
  for (size_t i = 0; i < modules.inputs.size(); ++i) {
    const Port& port = graph.inputs()[modules.inputs[i]];
    const Shape& shape = graph.shape(port.value);
    if (shape == imported->graph.shape(imported->graph.inputs()[i].value)) {
      continue;
    }
    return absl::FailedPreconditionError(absl::StrFormat(
        "RLtools cannot hold input %s of shape %s, as its first layer takes a "
        "vector; use the format onnx or cpp",
        Quote(port.name), ShapeText(shape)));
  }
  return absl::OkStatus();
}

std::vector<std::string> RltoolsNotices(const Graph& graph,
                                        const Modules& modules) {
  std::vector<std::string> notices;
  if (!modules.fast_grus.empty()) {
    notices.push_back(absl::StrFormat(
        "Only the file's example shows that GRU %s%s uses FAST_TANH. Compile "
        "RLtools' GRU for it.",
        Quote(modules.fast_grus.back()->name),
        modules.fast_grus.size() > 1 ? ", among others," : ""));
  }
  if (modules.inputs.size() < graph.inputs().size() ||
      !std::ranges::is_sorted(modules.inputs)) {
    notices.push_back(absl::StrFormat(
        "The file's inputs are, in this order: %s.",
        absl::StrJoin(modules.inputs, ", ", [&](std::string* text, size_t i) {
          *text += Quote(graph.inputs()[i].name);
        })));
  }
  for (const Node& node : graph.nodes()) {
    if (node.layer->type() != Standardize::kType ||
        static_cast<const Standardize&>(*node.layer).running().rows == 0) {
      continue;
    }
    notices.emplace_back(
        "RLtools does not record how many rows its statistics have seen. After "
        "an import, a pooled update needs a prior count.");
    break;
  }
  return notices;
}

}  // namespace

absl::StatusOr<Exported> WriteRltools(const Graph& graph,
                                      const std::optional<Example>& example) {
  ASSIGN_OR_RETURN(const Modules modules, FindModules(graph));
  if (modules.chain.empty()) {
    return absl::FailedPreconditionError(
        "RLtools cannot hold a model whose output is its input");
  }
  Contents contents;
  AddActor(graph, modules, contents);
  if (example) {
    AddExample(*example, modules, contents);
  } else {
    // Enough steps for the import to tell FAST_TANH from tanh.
    ASSIGN_OR_RETURN(const auto plan, MakePlan(graph));
    const int64_t count = AffordableSteps(*plan, 64, 1 << 16);
    const int64_t rows =
        plan->state_size() > 0 ? 1 + count / 32 : std::min<int64_t>(count, 4);
    const int64_t steps = plan->state_size() > 0 ? count / rows : 1;
    ASSIGN_OR_RETURN(Example made, MakeExample(plan, steps, rows));
    AddExample(std::move(made), modules, contents);
  }
  RETURN_IF_ERROR(CheckImport(graph, modules, contents));
  ASSIGN_OR_RETURN(std::string bytes, contents.Hdf5());
  return Exported{std::move(bytes), RltoolsNotices(graph, modules)};
}

}  // namespace reflexd::exports
