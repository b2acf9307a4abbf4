#include "bindings/python/call_site.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <bit>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "bindings/python/text.h"

namespace py = pybind11;

namespace hvd {
namespace {

struct Code {
  py::object object;  // keeps its address from being reused
  std::string path;
  bool in_library = false;
  std::unordered_map<int, CallSite> sites;  // by instruction
};

// The code and the instruction of every frame, innermost first.
using Path = std::vector<std::pair<PyCodeObject*, int>>;

struct PathHash {
  size_t operator()(const Path& path) const {
    uint64_t hash = 0;
    for (const auto& [code, instruction] : path) {
      hash = std::rotl(hash, 11) + reinterpret_cast<uintptr_t>(code) +
             (static_cast<uint64_t>(instruction) * 0x9E3779B97F4A7C15U);
    }
    return hash;
  }
};

struct Stack {
  py::list codes;  // keeps their addresses from being reused
  CallSite site;
  std::shared_ptr<const CallStack> description;
};

constexpr size_t kMostKnown = 4096;  // programs can make new code without end

using Stacks = std::unordered_map<Path, Stack, PathHash>;

struct Known {
  std::vector<std::string> library_folders;
  std::unordered_map<PyObject*, Code> codes;
  Stacks stacks;
  // The latest stack for each hash of an innermost frame. Most lines are reached in only one way.
  std::array<const Stacks::value_type*, 64> latest{};
  uint64_t forgotten = 0;  // how often `stacks` has been cleared
  py::object describe;
  Path scratch;
};

Known& known() {
  // Never destroyed, because the interpreter is gone by then.
  static auto* const instance = new Known;
  return *instance;
}

void forget_stacks() {
  known().latest = {};
  ++known().forgotten;
  std::exchange(known().stacks, {}).clear();
}

Code& code_of(PyFrameObject* frame) {
  auto object =
      py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  auto& codes = known().codes;
  if (const auto found = codes.find(object.ptr()); found != codes.end()) return found->second;

  if (codes.size() >= kMostKnown) std::exchange(codes, {}).clear();
  Code code{.object = object, .path = encode_text(object.attr("co_filename")), .sites = {}};
  code.in_library = std::ranges::any_of(known().library_folders, [&](const std::string& folder) {
    return code.path.starts_with(folder);
  });
  return codes.try_emplace(object.ptr(), std::move(code)).first->second;
}

// Not the line, since finding that means decoding a table.
int position_in(PyFrameObject* frame) { return PyFrame_GetLasti(frame); }

template <typename Visit>
void for_each_frame(Visit visit) {
  PyFrameObject* frame = PyEval_GetFrame();
  while (frame != nullptr) {
    visit(frame);
    frame = PyFrame_GetBack(frame);
    Py_XDECREF(frame);  // it is running, and so stays
  }
}

Path::value_type step_of(PyFrameObject* frame) {
  PyCodeObject* const code = PyFrame_GetCode(frame);
  Py_DECREF(code);
  return {code, position_in(frame)};
}

size_t slot_of(const Path::value_type& step) {
  return ((reinterpret_cast<uintptr_t>(step.first) / 16) + (static_cast<size_t>(step.second) / 2)) %
         known().latest.size();
}

// Null unless all frames are where they were at the latest call from this line.
const Stack* repeated_stack() {
  PyFrameObject* frame = PyEval_GetFrame();
  if (frame == nullptr) return nullptr;
  const Known& all = known();
  const uint64_t forgotten = all.forgotten;
  Path::value_type step = step_of(frame);
  const Stacks::value_type* const entry = all.latest[slot_of(step)];
  if (entry == nullptr) return nullptr;
  for (size_t depth = 0; depth < entry->first.size() && entry->first[depth] == step; ++depth) {
    // Making a frame object can start a garbage collection, and so any other call.
    frame = PyFrame_GetBack(frame);
    Py_XDECREF(frame);
    if (all.forgotten != forgotten) break;
    if (frame == nullptr) return depth + 1 == entry->first.size() ? &entry->second : nullptr;
    step = step_of(frame);
  }
  return nullptr;
}

Stack describe_stack() {
  using Span = std::tuple<uint64_t, uint32_t, uint32_t>;
  using Frame = std::tuple<uint64_t, uint32_t, py::str, std::vector<uint64_t>, std::vector<Span>>;
  Stack stack{.codes = py::list(), .site = call_site(), .description = {}};
  py::list frames;
  for_each_frame([&](PyFrameObject* frame) {
    const Code& code = code_of(frame);
    stack.codes.append(code.object);
    if (!code.in_library) frames.append(py::handle(reinterpret_cast<PyObject*>(frame)));
  });
  auto [digest, described] =
      known().describe(frames).cast<std::pair<uint64_t, std::vector<Frame>>>();
  CallStack description{.digest = digest, .frames = {}};
  for (auto& [function, position, site, conditions, ahead] : described) {
    description.frames.push_back(
        {function, position, encode_text(site), std::move(conditions), {}});
    for (const auto& [condition, first, last] : ahead) {
      description.frames.back().ahead.push_back({condition, first, last});
    }
  }
  stack.description = std::make_shared<const CallStack>(std::move(description));
  return stack;
}

const Stack& current_stack() {
  if (const Stack* const stack = repeated_stack()) return *stack;
  Stacks& stacks = known().stacks;
  // Taken out, in case another call starts meanwhile.
  Path path = std::move(known().scratch);
  path.clear();
  for_each_frame([&](PyFrameObject* frame) { path.push_back(step_of(frame)); });
  auto found = stacks.find(path);
  if (found == stacks.end()) {
    Stack stack = describe_stack();
    if (stacks.size() >= kMostKnown) forget_stacks();
    found = stacks.try_emplace(path, std::move(stack)).first;
  }
  if (!path.empty()) known().latest[slot_of(path.front())] = &*found;
  known().scratch = std::move(path);
  return found->second;
}

}  // namespace

CallSite call_site() {
  auto held = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (held) {
    auto* const frame = reinterpret_cast<PyFrameObject*>(held.ptr());
    Code* code = &code_of(frame);
    if (code->in_library) {
      auto* const caller = reinterpret_cast<PyObject*>(PyFrame_GetBack(frame));
      if (caller != nullptr) {
        held = py::reinterpret_steal<py::object>(caller);
        continue;
      }
      code = &code_of(frame);  // any code may have run
    }
    CallSite& site = code->sites[position_in(frame)];
    if (!site) {
      site = std::make_shared<const std::string>(code->path + ":" +
                                                 std::to_string(PyFrame_GetLineNumber(frame)));
    }
    return site;
  }
  return nullptr;
}

void locate(Request& request, size_t members) {
  const Kind kind = request.signature.kind;
  if (request.name || members == 1 || kind == Kind::kJoin || is_message(kind)) {
    request.site = call_site();
    return;
  }
  const Stack& stack = current_stack();
  request.site = stack.site;
  request.stack = stack.description;
}

void set_stack_describer(py::object describe) {
  if (describe.is(known().describe)) return;
  known().describe = std::move(describe);
  forget_stacks();
}

void add_library_folder(const std::string& folder) {
  forget_stacks();
  known().library_folders.push_back(folder);
  std::exchange(known().codes, {}).clear();
}

}  // namespace hvd
