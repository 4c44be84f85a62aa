// Finds the line of the user's program that is making a call.
#include "common/hash.h"
#include "python/internal.h"
// After pybind11, which includes Python.h.
#include <frameobject.h>

namespace ucc_safe::python {
namespace {

constexpr int kMaxFrames = 40;

py::object frames_module() { return py::module_::import("ucc_safe._frames"); }

std::string_view view_of(PyObject* text) {
  Py_ssize_t size = 0;
  const char* letters = PyUnicode_AsUTF8AndSize(text, &size);
  if (letters == nullptr) {
    PyErr_Clear();
    return "?";
  }
  return {letters, static_cast<std::size_t>(size)};
}

// See LIBRARY_PATHS in _frames.py. The user's own files are 0 away.
int distance_from_user(std::string_view file) {
  static std::vector<std::pair<std::string, int>> paths;  // needs the GIL
  if (paths.empty()) {
    auto fresh = frames_module().attr("LIBRARY_PATHS").cast<decltype(paths)>();
    paths = std::move(fresh);
  }
  const auto found =
      std::ranges::find_if(paths, [&](auto& path) { return file.starts_with(path.first); });
  return found == paths.end() ? 0 : found->second;
}

py::object steal(auto* object) {
  return py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(object));
}

PyFrameObject* as_frame(const py::object& frame) {
  return reinterpret_cast<PyFrameObject*>(frame.ptr());
}

// A frame keeps its code alive.
const PyCodeObject& code_of(const py::object& frame) {
  return *reinterpret_cast<PyCodeObject*>(steal(PyFrame_GetCode(as_frame(frame))).ptr());
}

}  // namespace

void locate_caller(CallOrigin& origin) {
  PyThreadState* const thread = retired() ? nullptr : PyGILState_GetThisThreadState();
  if (thread == nullptr) {
    return;
  }
  const py::gil_scoped_acquire gil;
  py::object nearest;
  int least_distance = INT_MAX;
  std::uint64_t stack = 0;
  py::object frame = steal(PyThreadState_GetFrame(thread));
  for (int depth = 0; frame && depth < kMaxFrames; ++depth) {
    const PyCodeObject& code = code_of(frame);
    stack = mix(mix(stack, code.co_firstlineno), view_of(code.co_name).size());
    if (least_distance == 0) {  // one more frame tells the callers of a helper apart
      break;
    }
    if (const int distance = distance_from_user(view_of(code.co_filename));
        distance < least_distance) {
      least_distance = distance;
      nearest = frame;
    }
    frame = steal(PyFrame_GetBack(as_frame(frame)));
  }
  if (!nearest) {
    return;
  }
  thread_local std::string thread_name;
  if (thread_name.empty()) {
    thread_name = frames_module().attr("thread_name")().cast<std::string>();
  }
  const std::string_view file = view_of(code_of(nearest).co_filename);
  // A library's file is shown with its folder.
  const std::size_t slash =
      file.rfind('/', least_distance > 0 ? file.rfind('/') - 1 : std::string::npos);
  origin.place << file.substr(slash + 1) << ":" << PyFrame_GetLineNumber(as_frame(nearest))
               << " in " << view_of(code_of(nearest).co_name) << ", on " << thread_name;
  origin.stack = stack | 1;
  origin.remark = exception_remark();
}

std::string exception_remark() {
  if (retired()) {
    return "";
  }
  const py::gil_scoped_acquire gil;
  PyObject* type = nullptr;
  PyObject* value = nullptr;
  PyObject* traceback = nullptr;
  PyErr_GetExcInfo(&type, &value, &traceback);
  const std::array owned{steal(type), steal(value), steal(traceback)};
  return value == nullptr || value == Py_None ? "" : remark_on(value);
}

std::string remark_on(PyObject* exception) {
  return frames_module().attr("remark_on")(py::handle(exception)).cast<std::string>();
}

}  // namespace ucc_safe::python
