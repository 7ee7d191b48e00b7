#include <utility>

#include "c_api/call.hpp"

using namespace tolva;
using namespace tolva::detail::c_api;

struct tolva_elementwise {
  Elementwise value;
};

struct tolva_scan {
  Scan value;
};

namespace {

using Names = std::vector<std::string>;

Names names_of(const char* const* list) {
  Names names;
  while (list != nullptr && *list != nullptr) names.emplace_back(*list++);
  return names;
}

std::vector<Argument> arguments_of(const Call& call, const tolva_argument* given, std::size_t count,
                                   const char* role) {
  std::vector<Argument> arguments;
  arguments.reserve(count);
  for (const auto& [tensor, value] : call.array(given, count, {role, 0})) {
    arguments.push_back(tensor != nullptr ? Argument(call.tensor(tensor, {role, std::ssize(arguments)}))
                                          : Argument(value));
  }
  return arguments;
}

std::vector<bool> marks_of(const std::int32_t* given, const Names& names) {
  return given != nullptr ? std::vector<bool>(given, given + names.size())
                          : std::vector<bool>(names.size(), true);
}

OptionalTensors optional_tensors(const Call& call, const tolva_tensor* given, const Names& names,
                                 const char* role) {
  OptionalTensors tensors;
  if (given == nullptr) return tensors;
  for (const tolva_tensor& entry : std::span(given, names.size())) {
    const bool left_out = entry.data == nullptr && entry.dtype == TOLVA_DEFAULT_DTYPE;
    tensors.push_back(call.optional_tensor(left_out ? nullptr : &entry, {role, std::ssize(tensors)}));
  }
  return tensors;
}

const Elementwise& kernel_of(const Call& call, const tolva_elementwise* kernel) {
  return call.required(kernel, "kernel").value;
}

/// A scan, and the arguments whose lengths its signature gives.
struct ScanCall {
  ScanCall(const Call& call, const tolva_scan* handle, const tolva_scan_arguments* given)
      : call(call), scan(call.required(handle, "scan").value), names(scan.signature()) {
    const auto fields = call.sized(&call.required(given, "arguments"), "arguments");
    arguments.inputs = call.tensors(fields.inputs, names.inputs.size(), "input");
    arguments.params = arguments_of(call, fields.params, names.params.size(), "param");
    arguments.state = fields.state != nullptr ? arguments_of(call, fields.state, names.state.size(), "state")
                                              : std::vector<Argument>(names.state.size());
    arguments.dtype = call.dtype(fields.dtype);
    arguments.lengths = call.optional_tensor(fields.lengths, "lengths");
  }

  ScanResults results(const tolva_scan_results* given, const char* role) const {
    const auto fields = call.sized(&call.required(given, role), role);
    return {optional_tensors(call, fields.outputs, names.outputs, "output"),
            optional_tensors(call, fields.state, names.state, "final state")};
  }

  ScanGradients gradients(const tolva_scan_gradients* given) const {
    const auto fields = call.sized(&call.required(given, "gradients"), "gradients");
    return {optional_tensors(call, fields.inputs, names.inputs, "the gradient of input"),
            optional_tensors(call, fields.params, names.params, "the gradient of param"),
            optional_tensors(call, fields.state, names.state, "the gradient of state")};
  }

  std::vector<TensorView> checkpoints(const tolva_tensor* given) const {
    return call.tensors(given, given != nullptr ? names.state.size() : 0, "checkpoint");
  }

  const Call& call;
  const Scan& scan;
  const ScanSignature& names;
  ScanArguments arguments;
};

template <class Handle>
tolva_status write_source(const char* operation, const Handle* handle, const char* target, tolva_dtype dtype,
                          char* buffer, size_t capacity, size_t* length) {
  return guarded(operation, [&](const Call& call) {
    const auto& kernel = call.required(handle, "kernel").value;
    call.write(kernel.source(call.text(target, "target"), call.dtype(dtype).value_or(DType::float32)), buffer,
               capacity, length);
  });
}

}  // namespace

tolva_status tolva_elementwise_create(const char* source, const char* const* inputs,
                                      const char* const* outputs, tolva_elementwise** kernel) {
  return guarded("elementwise", [&](const Call& call) {
    auto& handle = call.new_handle(kernel);
    handle = new tolva_elementwise{{call.text(source, "source"), names_of(inputs), names_of(outputs)}};
  });
}

void tolva_elementwise_destroy(tolva_elementwise* kernel) { delete kernel; }

tolva_status tolva_elementwise_shape(const tolva_elementwise* kernel, const tolva_argument* inputs,
                                     tolva_shape* shape) {
  return guarded("elementwise", [&](const Call& call) {
    const Elementwise& self = kernel_of(call, kernel);
    call.write(self.shape(arguments_of(call, inputs, self.inputs().size(), "input")), shape);
  });
}

tolva_status tolva_elementwise_output_shape(const tolva_elementwise* kernel, const tolva_argument* inputs,
                                            size_t output, tolva_shape* shape) {
  return guarded("elementwise", [&](const Call& call) {
    const Elementwise& self = kernel_of(call, kernel);
    call.write(self.output_shape(arguments_of(call, inputs, self.inputs().size(), "input"), output), shape);
  });
}

tolva_status tolva_elementwise_run(const tolva_elementwise* kernel, const tolva_argument* inputs,
                                   const tolva_tensor* outputs, tolva_dtype dtype,
                                   const tolva_context* context) {
  return guarded("elementwise", [&](const Call& call) {
    const Elementwise& self = kernel_of(call, kernel);
    self.run(arguments_of(call, inputs, self.inputs().size(), "input"),
             call.tensors(outputs, self.outputs().size(), "output"), call.context(context),
             call.dtype(dtype));
  });
}

tolva_status tolva_elementwise_backward(const tolva_elementwise* kernel, const int32_t* wanted,
                                        const int32_t* given, tolva_elementwise** backward) {
  return guarded("elementwise", [&](const Call& call) {
    auto& handle = call.new_handle(backward);
    const Elementwise& self = kernel_of(call, kernel);
    handle = new tolva_elementwise{
        self.backward(marks_of(wanted, self.inputs()), marks_of(given, self.outputs()))};
  });
}

tolva_status tolva_elementwise_tangent(const tolva_elementwise* kernel, const int32_t* given,
                                       tolva_elementwise** tangent) {
  return guarded("elementwise", [&](const Call& call) {
    auto& handle = call.new_handle(tangent);
    const Elementwise& self = kernel_of(call, kernel);
    handle = new tolva_elementwise{self.tangent(marks_of(given, self.inputs()))};
  });
}

tolva_status tolva_elementwise_source(const tolva_elementwise* kernel, const char* target, tolva_dtype dtype,
                                      char* buffer, size_t capacity, size_t* length) {
  return write_source("elementwise", kernel, target, dtype, buffer, capacity, length);
}

tolva_status tolva_elementwise_bind(const tolva_elementwise* kernel, const tolva_argument* arguments,
                                    tolva_epilogue** epilogue) {
  return guarded("epilogue", [&](const Call& call) {
    auto& handle = call.new_handle(epilogue);
    const Elementwise& self = kernel_of(call, kernel);
    const std::size_t count = self.inputs().empty() ? 0 : self.inputs().size() - 1;
    handle = new tolva_epilogue{self.bind(arguments_of(call, arguments, count, "argument"))};
  });
}

tolva_status tolva_epilogue_named(const char* name, tolva_epilogue** epilogue) {
  return guarded("epilogue", [&](const Call& call) {
    auto& handle = call.new_handle(epilogue);
    handle = new tolva_epilogue{Epilogue::named(call.text(name, "name"))};
  });
}

void tolva_epilogue_destroy(tolva_epilogue* epilogue) { delete epilogue; }

tolva_status tolva_scan_create(const char* source, const tolva_scan_signature* signature, tolva_scan** scan) {
  return guarded("scan", [&](const Call& call) {
    auto& handle = call.new_handle(scan);
    const auto fields = call.sized(&call.required(signature, "signature"), "signature");
    if (!std::in_range<int>(fields.axis))
      call.refuse("axis", "must fit in 32 bits but is " + std::to_string(fields.axis));
    ScanSignature names{names_of(fields.inputs),  names_of(fields.params), names_of(fields.state),
                        names_of(fields.outputs), fields.reverse != 0,     static_cast<int>(fields.axis)};
    handle = new tolva_scan{{call.text(source, "source"), std::move(names)}};
  });
}

void tolva_scan_destroy(tolva_scan* scan) { delete scan; }

tolva_status tolva_scan_shape(const tolva_scan* scan, const tolva_scan_arguments* arguments,
                              tolva_shape* shape) {
  return guarded("scan", [&](const Call& call) {
    const ScanCall loop(call, scan, arguments);
    call.write(loop.scan.shape(loop.arguments), shape);
  });
}

tolva_status tolva_scan_output_shape(const tolva_scan* scan, const tolva_scan_arguments* arguments,
                                     size_t output, tolva_shape* shape) {
  return guarded("scan", [&](const Call& call) {
    const ScanCall loop(call, scan, arguments);
    call.write(loop.scan.output_shape(loop.arguments, output), shape);
  });
}

tolva_status tolva_scan_state_shape(const tolva_scan* scan, const tolva_scan_arguments* arguments,
                                    size_t state, tolva_shape* shape) {
  return guarded("scan", [&](const Call& call) {
    const ScanCall loop(call, scan, arguments);
    call.write(loop.scan.state_shape(loop.arguments, state), shape);
  });
}

tolva_status tolva_scan_checkpoint_shape(const tolva_scan* scan, const tolva_scan_arguments* arguments,
                                         tolva_shape* shape) {
  return guarded("scan", [&](const Call& call) {
    const ScanCall loop(call, scan, arguments);
    call.write(loop.scan.checkpoint_shape(loop.arguments), shape);
  });
}

tolva_status tolva_scan_run(const tolva_scan* scan, const tolva_scan_arguments* arguments,
                            const tolva_scan_results* results, const tolva_tensor* checkpoints,
                            const tolva_context* context) {
  return guarded("scan", [&](const Call& call) {
    const ScanCall loop(call, scan, arguments);
    loop.scan.run(loop.arguments, loop.results(results, "results"), loop.checkpoints(checkpoints),
                  call.context(context));
  });
}

tolva_status tolva_scan_backward(const tolva_scan* scan, const tolva_scan_arguments* arguments,
                                 const tolva_tensor* checkpoints, const tolva_scan_results* result_gradients,
                                 const tolva_scan_gradients* gradients, const tolva_context* context) {
  return guarded("scan", [&](const Call& call) {
    const ScanCall loop(call, scan, arguments);
    loop.scan.backward(loop.arguments, loop.checkpoints(checkpoints),
                       loop.results(result_gradients, "result_gradients"), loop.gradients(gradients),
                       call.context(context));
  });
}

tolva_status tolva_scan_source(const tolva_scan* scan, const char* target, tolva_dtype dtype, char* buffer,
                               size_t capacity, size_t* length) {
  return write_source("scan", scan, target, dtype, buffer, capacity, length);
}
