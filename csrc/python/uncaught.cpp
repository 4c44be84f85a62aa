// Sees the exception that ends the program, whatever hooks the program has installed.
#include "python/internal.h"

namespace ucc_safe::python {
namespace {

PyObject* reporter = nullptr;  // needs the GIL

void report_uncaught(PyObject* exception) {
  Py_XDECREF(PyObject_CallOneArg(reporter, exception));
  PyErr_Clear();
}

// Written in Python, an audit hook would slow down every audited call, such as id().
int audit(const char* event, PyObject* arguments, void* /*unused*/) {
  if (std::string_view(event) == "sys.excepthook") {
    report_uncaught(PyTuple_GetItem(arguments, 2));
  }
  return 0;
}

// Python calls no hook for an uncaught SystemExit, but reads its code when no frame is left.
PyObject* get_attribute_of_exit(PyObject* exception, PyObject* name) {
  if (PyEval_GetFrame() == nullptr && PyUnicode_CompareWithASCIIString(name, "code") == 0) {
    report_uncaught(exception);
  }
  return PyObject_GenericGetAttr(exception, name);
}

}  // namespace

// Call it once, with the GIL. `report` gets the exception, and what it raises is dropped.
void on_uncaught_exception(py::function report) {
  reporter = report.release().ptr();
  PySys_AddAuditHook(audit, nullptr);
  reinterpret_cast<PyTypeObject*>(PyExc_SystemExit)->tp_getattro = get_attribute_of_exit;
}

}  // namespace ucc_safe::python
