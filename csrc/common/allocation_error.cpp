// torch's copy of pybind11 rejects the stable-ABI macro.
#undef TORCH_TARGET_VERSION

#include "common/allocation_error.h"

#include <pybind11/pybind11.h>

#include <string>
#include <utility>

namespace py = pybind11;

namespace triops {
namespace {

// The exception is caught by torch's pybind11, whose version may differ from this module's.
// builtin_exception has the same layout in every version, and error_already_set does not.
class PythonError final : public py::builtin_exception {
 public:
  explicit PythonError(py::error_already_set error)
      : builtin_exception(py::str(error.value())), error_(std::move(error)) {}

  void set_error() const override { PyErr_SetObject(error_.type().ptr(), error_.value().ptr()); }

 private:
  py::error_already_set error_;
};

}  // namespace

void rethrow_allocation_error(const std::vector<int64_t>& sizes, size_t element_size, int device) {
  const py::gil_scoped_acquire gil;
  try {
    py::list shape;
    for (const int64_t size : sizes) shape.append(size);
    shape.append(element_size);
    const py::module_ torch = py::module_::import("torch");
    torch.attr("empty")(shape, py::arg("dtype") = torch.attr("uint8"),
                        py::arg("device") = device < 0 ? "cpu" : "cuda:" + std::to_string(device));
  } catch (py::error_already_set& error) {
    throw PythonError(std::move(error));
  }
}

}  // namespace triops
