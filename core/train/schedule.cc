#include "core/train/schedule.h"

#include <algorithm>
#include <map>
#include <utility>

#include "core/plan/arena.h"
#include "core/plan/plan.h"

namespace reflexd::train {
namespace {

// The strongly connected components of a graph, each after those that it
// needs. This is Tarjan's algorithm, with a stack of its own because a model
// can be deep.
std::vector<std::vector<int>> Components(
    const std::vector<std::vector<int>>& needs) {
  constexpr int kUnseen = -1;
  const int done = static_cast<int>(needs.size());
  std::vector<int> number(needs.size(), kUnseen);
  std::vector<int> lowest(needs.size());
  std::vector<int> open;
  std::vector<std::pair<int, size_t>> path;  // A vertex and its next edge.
  std::vector<std::vector<int>> components;
  int seen = 0;
  const auto enter = [&](int vertex) {
    number[vertex] = lowest[vertex] = seen++;
    open.push_back(vertex);
    path.emplace_back(vertex, 0);
  };
  for (int root = 0; root < done; ++root) {
    if (number[root] == kUnseen) enter(root);
    while (!path.empty()) {
      const auto [vertex, edge] = path.back();
      if (edge < needs[vertex].size()) {
        const int other = needs[vertex][edge];
        if (number[other] == kUnseen) {
          enter(other);
        } else {
          lowest[vertex] = std::min(lowest[vertex], lowest[other]);
          ++path.back().second;
        }
        continue;
      }
      path.pop_back();
      if (lowest[vertex] < number[vertex]) continue;
      std::vector<int>& component = components.emplace_back();
      while (component.empty() || component.back() != vertex) {
        component.push_back(open.back());
        lowest[open.back()] = done;
        open.pop_back();
      }
      std::ranges::sort(component);
    }
  }
  return components;
}

template <typename Visit>
void ForEachBuffer(const Stage& stage, Visit visit) {
  for (const ops::Carry& carry : stage.carries) {
    visit(carry.current);
    visit(carry.next);
  }
  for (const ops::Op* op : stage.ops) {
    std::ranges::for_each(op->inputs, visit);
    std::ranges::for_each(op->outputs, visit);
  }
}

}  // namespace

std::vector<Stage> Schedule(absl::Span<const ops::Op> ops,
                            absl::Span<const ops::Carry> carries) {
  // The vertices are the ops and then the carries.
  const int op_count = static_cast<int>(ops.size());
  std::map<ops::BufferId, int> producers;
  for (int i = 0; i < op_count; ++i) {
    for (const ops::BufferId output : ops[i].outputs) producers[output] = i;
  }
  for (int i = 0; i < std::ssize(carries); ++i)
    producers[carries[i].current] = op_count + i;

  std::vector<std::vector<int>> needs;
  const auto add_vertex = [&](absl::Span<const ops::BufferId> inputs) {
    needs.emplace_back();
    for (const ops::BufferId input : inputs) {
      const auto producer = producers.find(input);
      if (producer != producers.end()) needs.back().push_back(producer->second);
    }
  };
  for (const ops::Op& op : ops) add_vertex(op.inputs);
  for (const ops::Carry& carry : carries) add_vertex({carry.next});

  std::vector<Stage> stages;
  for (const std::vector<int>& component : Components(needs)) {
    Stage& stage = stages.emplace_back();
    stage.loop = component.size() > 1 ||
                 std::ranges::count(needs[component[0]], component[0]) > 0;
    for (const int vertex : component) {
      if (vertex < op_count) {
        stage.ops.push_back(&ops[vertex]);
      } else {
        stage.carries.push_back(carries[vertex - op_count]);
      }
    }
  }
  return stages;
}

std::vector<Stage> StagesFor(std::set<ops::BufferId> wanted,
                             absl::Span<const Stage> stages) {
  std::vector<Stage> needed;
  for (auto stage = stages.rbegin(); stage != stages.rend(); ++stage) {
    const ops::Op& op = *stage->ops[0];
    if (std::ranges::none_of(
            op.outputs, [&](ops::BufferId id) { return wanted.contains(id); }))
      continue;
    wanted.insert(op.inputs.begin(), op.inputs.end());
    needed.push_back(*stage);
  }
  std::ranges::reverse(needed);
  return needed;
}

int64_t PlaceBuffers(ops::Program& program,
                     absl::Span<const Stage* const> stages,
                     const std::vector<ops::BufferId>& kept) {
  std::vector<size_t> last_use(program.buffers.size());
  for (size_t i = 0; i < stages.size(); ++i) {
    ForEachBuffer(*stages[i], [&](ops::BufferId id) { last_use[id] = i; });
  }
  ArenaLayout arena(kArenaAlignment);
  std::vector<bool> placed(program.buffers.size());
  const auto place = [&](ops::BufferId id) {
    ops::Buffer& buffer = program.buffers[id];
    if (buffer.shared() || placed[id]) return;
    placed[id] = true;
    buffer.offset = arena.Reserve(buffer.size);
  };
  for (const ops::BufferId id : kept) {
    place(id);
    last_use[id] = stages.size();
  }
  for (size_t i = 0; i < stages.size(); ++i) {
    ForEachBuffer(*stages[i], place);
    ForEachBuffer(*stages[i], [&](ops::BufferId id) {
      const ops::Buffer& buffer = program.buffers[id];
      if (!buffer.shared() && last_use[id] == i) arena.Release(buffer.offset);
    });
  }
  return arena.peak();
}

}  // namespace reflexd::train
