// The C API, for C99 and later. Each function does what its namesake in the C++ headers does.
//
// - A call that can fail returns a status, and tolva_last_error() then says why. Nothing aborts or throws.
// - A struct that starts with `size` may grow. Set `size` to its sizeof; 0 is the default of every other
//   field. A null pointer to options or to a context means all the defaults.
// - Handles never change, so any number of threads may use one at once. A failed call gives a null handle,
//   and destroying a null handle does nothing.
// - No pointer is kept after a call returns, but for the data that a handle is said to borrow.
#ifndef TOLVA_TOLVA_H
#define TOLVA_TOLVA_H

#include <stddef.h>
#include <stdint.h>

// The same definition as the C++ headers'.
#define TOLVA_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

// ---- Errors and settings

typedef int32_t tolva_status;
enum {
  TOLVA_SUCCESS = 0,
  TOLVA_VALUE_ERROR = 1,    ///< An argument has a wrong shape, device or value.
  TOLVA_TYPE_ERROR = 2,     ///< An element type is unsupported or cannot be cast.
  TOLVA_MEMORY_ERROR = 3,   ///< A result or a temporary does not fit in memory.
  TOLVA_RUNTIME_ERROR = 4,  ///< The GPU driver or a CUDA library is missing or failed.
  TOLVA_CANCELLED = 5       ///< The call was stopped on request, and its results are unspecified.
};

/// The UTF-8 message of the last call that failed on this thread, or "". It lasts until the next failure.
TOLVA_API const char* tolva_last_error(void);

/// Rises only when a program built against an earlier header would break.
enum { TOLVA_ABI_VERSION = 1 };
TOLVA_API int32_t tolva_abi_version(void);
/// The release, such as "0.1.0".
TOLVA_API const char* tolva_version(void);

/// From now on, a call of this thread asks `requested` about ten times a second, on this thread alone, and
/// stops with TOLVA_CANCELLED if the answer is not 0. A null function ends that.
typedef int32_t (*tolva_cancel_check)(void* user_data);
TOLVA_API void tolva_set_cancel_check(tolva_cancel_check requested, void* user_data);

/// From now on, the sliced contractions of this thread tell `report` what share of their slices is done:
/// about ten times a second, and at their end. A null function ends that.
typedef void (*tolva_progress_report)(double share, void* user_data);
TOLVA_API void tolva_set_progress_report(tolva_progress_report report, void* user_data);

/// With 0, the default, OpenMP's own setting holds.
TOLVA_API tolva_status tolva_set_num_threads(int32_t count);
TOLVA_API int32_t tolva_get_num_threads(void);
/// "baseline", "avx2", "avx512" or "neon".
TOLVA_API tolva_status tolva_instruction_set(const char** name);
/// Without a driver this fails, and the message says what is missing.
TOLVA_API tolva_status tolva_cuda_device_count(int32_t* count);

// ---- Tensors

typedef int32_t tolva_dtype;
enum {
  TOLVA_DEFAULT_DTYPE = 0,  ///< As an option, the type follows from the tensors. No tensor has it.
  TOLVA_BOOL = 1,
  TOLVA_INT8 = 2,
  TOLVA_INT16 = 3,
  TOLVA_INT32 = 4,
  TOLVA_INT64 = 5,
  TOLVA_UINT8 = 6,
  TOLVA_UINT16 = 7,
  TOLVA_UINT32 = 8,
  TOLVA_UINT64 = 9,
  TOLVA_FLOAT16 = 10,
  TOLVA_BFLOAT16 = 11,
  TOLVA_FLOAT32 = 12,
  TOLVA_FLOAT64 = 13,
  TOLVA_COMPLEX64 = 14,
  TOLVA_COMPLEX128 = 15
};

enum { TOLVA_CPU = 0, TOLVA_CUDA = 1 };

typedef struct tolva_device {
  int32_t kind;
  int32_t index;
} tolva_device;

enum {
  TOLVA_CONJUGATE = 1,  ///< The values are the conjugates of what is stored.
  TOLVA_SPARSE = 2,     ///< In einsum only: `data` is a tolva_sparse_matrix*, and no other field is read.
  TOLVA_NUMBER =
      4  ///< For a tolva_op only: `data` points to a double on the host, and no other field is read.
};

/// A view of memory that the caller owns. Inputs are never written.
typedef struct tolva_tensor {
  void* data;  ///< The element whose indices are all 0.
  tolva_dtype dtype;
  int32_t rank;
  const int64_t* shape;
  const int64_t* strides;  ///< In elements, and may be negative or 0. Null means row-major.
  tolva_device device;
  uint64_t flags;
} tolva_tensor;

enum { TOLVA_MAX_RANK = 64 };

typedef struct tolva_shape {
  int64_t rank;
  int64_t extents[TOLVA_MAX_RANK];
} tolva_shape;

/// A whole number also serves integer tensors.
typedef struct tolva_scalar {
  double real;
  double imag;
} tolva_scalar;

/// Gives memory on the operands' device, aligned to 64 bytes on a CPU and 256 on a GPU, or null. The caller
/// may release it, in stream order, once the call has returned.
typedef void* (*tolva_allocator)(void* user_data, size_t bytes);

/// Temporary memory is `workspace` if that is given, else from `allocate` if that is, else from tolva's pool.
typedef struct tolva_context {
  size_t size;
  void* stream;     ///< The CUstream or cudaStream_t to queue GPU work on. Null is the legacy default stream.
  void* workspace;  ///< On the operands' device, aligned to 256 bytes. It is an error if a call needs more.
  size_t workspace_bytes;
  tolva_allocator allocate;
  void* user_data;
} tolva_context;

// Text comes back as from snprintf: `buffer` gets what fits in `capacity` bytes with a terminator, and
// `length`, unless it is null, the length of the whole text.

// ---- Generated kernels
//
// A list of names ends with a null pointer, and a null list is empty. An array of arguments or tensors has
// one entry for each name.

typedef struct tolva_elementwise tolva_elementwise;
typedef struct tolva_epilogue tolva_epilogue;
typedef struct tolva_scan tolva_scan;

/// A tensor or, if that is null, a number.
typedef struct tolva_argument {
  const tolva_tensor* tensor;
  double value;
} tolva_argument;

TOLVA_API tolva_status tolva_elementwise_create(const char* source, const char* const* inputs,
                                                const char* const* outputs, tolva_elementwise** kernel);
TOLVA_API void tolva_elementwise_destroy(tolva_elementwise* kernel);
/// The shape that the inputs broadcast to. A reduction may leave an output narrower.
TOLVA_API tolva_status tolva_elementwise_shape(const tolva_elementwise* kernel, const tolva_argument* inputs,
                                               tolva_shape* shape);
TOLVA_API tolva_status tolva_elementwise_output_shape(const tolva_elementwise* kernel,
                                                      const tolva_argument* inputs, size_t output,
                                                      tolva_shape* shape);
TOLVA_API tolva_status tolva_elementwise_run(const tolva_elementwise* kernel, const tolva_argument* inputs,
                                             const tolva_tensor* outputs, tolva_dtype dtype,
                                             const tolva_context* context);
/// The kernel from the inputs, and then a gradient for each output marked in `given`, to the gradient of each
/// input marked in `wanted`. Null marks all.
TOLVA_API tolva_status tolva_elementwise_backward(const tolva_elementwise* kernel, const int32_t* wanted,
                                                  const int32_t* given, tolva_elementwise** backward);
/// The kernel from the inputs, and then a tangent for each input marked in `given`, to the outputs' tangents.
TOLVA_API tolva_status tolva_elementwise_tangent(const tolva_elementwise* kernel, const int32_t* given,
                                                 tolva_elementwise** tangent);
/// `target` is "cuda" or "cpu".
TOLVA_API tolva_status tolva_elementwise_source(const tolva_elementwise* kernel, const char* target,
                                                tolva_dtype dtype, char* buffer, size_t capacity,
                                                size_t* length);
/// The kernel as an epilogue, which borrows the data of `arguments`: one for every input but the first.
TOLVA_API tolva_status tolva_elementwise_bind(const tolva_elementwise* kernel,
                                              const tolva_argument* arguments, tolva_epilogue** epilogue);

/// "relu", "gelu" or "silu".
TOLVA_API tolva_status tolva_epilogue_named(const char* name, tolva_epilogue** epilogue);
TOLVA_API void tolva_epilogue_destroy(tolva_epilogue* epilogue);

typedef struct tolva_scan_signature {
  size_t size;
  const char* const* inputs;
  const char* const* params;
  const char* const* state;
  const char* const* outputs;
  int64_t reverse;
  int64_t
      axis;  ///< The mode that is time, in each input and each output. A negative one counts from the end.
} tolva_scan_signature;

typedef struct tolva_scan_arguments {
  size_t size;
  const tolva_tensor* inputs;
  const tolva_argument* params;
  const tolva_argument* state;  ///< Null starts every state at 0.
  tolva_dtype dtype;
  int32_t reserved;
  const tolva_tensor* lengths;  ///< Null, or integers whose modes line up with the leading modes of a step.
} tolva_scan_arguments;

/// Results or their gradients. Here and in tolva_scan_gradients, a null array and an entry that is all 0 are
/// left out: they are not computed, or count as 0.
typedef struct tolva_scan_results {
  size_t size;
  const tolva_tensor* outputs;
  const tolva_tensor* state;
} tolva_scan_results;

typedef struct tolva_scan_gradients {
  size_t size;
  const tolva_tensor* inputs;
  const tolva_tensor* params;
  const tolva_tensor* state;
} tolva_scan_gradients;

TOLVA_API tolva_status tolva_scan_create(const char* source, const tolva_scan_signature* signature,
                                         tolva_scan** scan);
TOLVA_API void tolva_scan_destroy(tolva_scan* scan);
/// The shape that the steps broadcast to, with time. A reduction may leave an output or a state narrower.
TOLVA_API tolva_status tolva_scan_shape(const tolva_scan* scan, const tolva_scan_arguments* arguments,
                                        tolva_shape* shape);
TOLVA_API tolva_status tolva_scan_output_shape(const tolva_scan* scan, const tolva_scan_arguments* arguments,
                                               size_t output, tolva_shape* shape);
TOLVA_API tolva_status tolva_scan_state_shape(const tolva_scan* scan, const tolva_scan_arguments* arguments,
                                              size_t state, tolva_shape* shape);
TOLVA_API tolva_status tolva_scan_checkpoint_shape(const tolva_scan* scan,
                                                   const tolva_scan_arguments* arguments, tolva_shape* shape);
/// `checkpoints` is null, or to prepare for the backward pass a tensor for each state.
TOLVA_API tolva_status tolva_scan_run(const tolva_scan* scan, const tolva_scan_arguments* arguments,
                                      const tolva_scan_results* results, const tolva_tensor* checkpoints,
                                      const tolva_context* context);
TOLVA_API tolva_status tolva_scan_backward(const tolva_scan* scan, const tolva_scan_arguments* arguments,
                                           const tolva_tensor* checkpoints,
                                           const tolva_scan_results* result_gradients,
                                           const tolva_scan_gradients* gradients,
                                           const tolva_context* context);
TOLVA_API tolva_status tolva_scan_source(const tolva_scan* scan, const char* target, tolva_dtype dtype,
                                         char* buffer, size_t capacity, size_t* length);

// ---- Contractions
//
// out = alpha * contraction + beta * out. A null `alpha` is 1 and a null `beta` is 0, when `out` is not read.

typedef struct tolva_plan tolva_plan;

enum {
  TOLVA_OPTIMIZE_AUTO = 0,
  TOLVA_OPTIMIZE_GREEDY = 1,
  TOLVA_OPTIMIZE_OPTIMAL = 2,
  TOLVA_OPTIMIZE_NONE = 3
};
enum { TOLVA_PRECISION_FULL = 0, TOLVA_PRECISION_TF32 = 1 };
enum { TOLVA_END_OF_STEP = -1 };

/// A label of which one slice takes `block` values. In an equation of text it is the letter's code point.
typedef struct tolva_sliced_label {
  int64_t label;
  int64_t block;
} tolva_sliced_label;

/// The slices with the numbers begin, begin + step, ... below end.
typedef struct tolva_slice_range {
  int64_t begin;
  int64_t end;
  int64_t step;
} tolva_slice_range;

typedef struct tolva_einsum_options {
  size_t size;
  tolva_dtype dtype;  ///< The type of the computation.
  int32_t optimize;
  int32_t precision;
  int32_t autotune;
  size_t memory_limit;  ///< A bound on temporary bytes. 0 is no bound.
  /// Used in place of a search. Each step is positions in the current list of operands, whose end its result
  /// joins, and then TOLVA_END_OF_STEP.
  const int32_t* path;
  size_t path_length;
  const tolva_epilogue* epilogue;  ///< A plan borrows the data bound to it, but not the handle.
  /// The labels to slice, or null to leave that to the planner. Slices are numbered in row-major order.
  const tolva_sliced_label* sliced;
  size_t sliced_count;
} tolva_einsum_options;

TOLVA_API tolva_status tolva_einsum_shape(const char* equation, size_t count, const tolva_tensor* operands,
                                          tolva_shape* shape);
TOLVA_API tolva_status tolva_einsum(const char* equation, size_t count, const tolva_tensor* operands,
                                    const tolva_tensor* out, const tolva_scalar* alpha,
                                    const tolva_scalar* beta, const tolva_einsum_options* options,
                                    const tolva_context* context);
/// `labels` has a number from 0 up for each mode of each operand in turn, and then for each mode of `out`.
TOLVA_API tolva_status tolva_einsum_labeled(const int32_t* labels, size_t count, const tolva_tensor* operands,
                                            const tolva_tensor* out, const tolva_scalar* alpha,
                                            const tolva_scalar* beta, const tolva_einsum_options* options,
                                            const tolva_context* context);
TOLVA_API tolva_status tolva_tensordot(const tolva_tensor* a, const tolva_tensor* b, size_t count,
                                       const int32_t* axes_a, const int32_t* axes_b, const tolva_tensor* out,
                                       const tolva_context* context);
/// Copies `a` with mode `axes[i]` as mode i of `out`.
TOLVA_API tolva_status tolva_transpose(const tolva_tensor* a, const int32_t* axes, const tolva_tensor* out,
                                       const tolva_context* context);

/// A plan takes operands of the same shapes, types and device, with any strides. No data is read to make it.
TOLVA_API tolva_status tolva_plan_create(const char* equation, size_t count, const tolva_tensor* operands,
                                         const tolva_einsum_options* options, tolva_plan** plan);
TOLVA_API tolva_status tolva_plan_create_labeled(const int32_t* labels, size_t count,
                                                 const tolva_tensor* operands, int32_t out_rank,
                                                 const tolva_einsum_options* options, tolva_plan** plan);
TOLVA_API void tolva_plan_destroy(tolva_plan* plan);
TOLVA_API tolva_status tolva_plan_run(const tolva_plan* plan, size_t count, const tolva_tensor* operands,
                                      const tolva_tensor* out, const tolva_scalar* alpha,
                                      const tolva_scalar* beta, const tolva_context* context);
/// Runs some slices, on dense operands. The results of all slices add up to the whole.
TOLVA_API tolva_status tolva_plan_run_slices(const tolva_plan* plan, const tolva_slice_range* slices,
                                             size_t count, const tolva_tensor* operands,
                                             const tolva_tensor* out, const tolva_scalar* alpha,
                                             const tolva_scalar* beta, const tolva_context* context);
/// The result is mantissa * 10^exponent, where `exponent` is real and of rank 0. Null `slices` are all of
/// them.
TOLVA_API tolva_status tolva_plan_run_stripped(const tolva_plan* plan, const tolva_slice_range* slices,
                                               size_t count, const tolva_tensor* operands,
                                               const tolva_tensor* mantissa, const tolva_tensor* exponent,
                                               const tolva_context* context);
TOLVA_API tolva_status tolva_plan_slices(const tolva_plan* plan, int64_t* count);
/// In the form of tolva_einsum_options, and never null. They last as long as the plan.
TOLVA_API tolva_status tolva_plan_sliced(const tolva_plan* plan, const tolva_sliced_label** sliced,
                                         size_t* count);
TOLVA_API tolva_status tolva_plan_shape(const tolva_plan* plan, tolva_shape* shape);
TOLVA_API tolva_status tolva_plan_dtype(const tolva_plan* plan, tolva_dtype* dtype);
TOLVA_API tolva_status tolva_plan_flops(const tolva_plan* plan, double* flops);
/// In the form of tolva_einsum_options. It lasts as long as the plan.
TOLVA_API tolva_status tolva_plan_path(const tolva_plan* plan, const int32_t** path, size_t* length);
/// For operands laid out as those that made the plan, and a row-major result apart from them.
TOLVA_API tolva_status tolva_plan_workspace_bytes(const tolva_plan* plan, size_t* bytes);
/// For exactly this call, on dense operands.
TOLVA_API tolva_status tolva_plan_workspace_bytes_for(const tolva_plan* plan, size_t count,
                                                      const tolva_tensor* operands, const tolva_tensor* out,
                                                      const tolva_scalar* beta, size_t* bytes);
TOLVA_API tolva_status tolva_plan_describe(const tolva_plan* plan, char* buffer, size_t capacity,
                                           size_t* length);

// ---- Batched decompositions
//
// The last two modes are the matrix and any others are the batch. A gradient that is null is zero.

enum { TOLVA_LOWER = 0, TOLVA_UPPER = 1 };
/// What the `_ex` forms write to `info`, an int32 per matrix.
enum { TOLVA_INFO_SUCCESS = 0, TOLVA_INFO_NO_CONVERGENCE = 1, TOLVA_INFO_NOT_FINITE = 2 };
/// The matrix is singular, or for Cholesky's factor not positive definite.
enum { TOLVA_INFO_SINGULAR = 3 };

typedef struct tolva_eigh_options {
  size_t size;
  int32_t uplo;  ///< The triangle that is read.
  int32_t unsorted;
  double tol;
  int64_t max_sweeps;  ///< 0 is 100.
} tolva_eigh_options;

typedef struct tolva_svd_options {
  size_t size;
  int64_t thin;
  int64_t rank;  ///< Keeps this many of the largest values, with thin factors. 0 keeps all.
  double tol;
  int64_t max_sweeps;  ///< 0 is 100.
} tolva_svd_options;

/// What an adjoint does at repeated values: give an exact gradient or NaN, or leave out their coupling.
enum { TOLVA_REPEATED_EXACT = 0, TOLVA_REPEATED_DROP = 1 };

typedef struct tolva_adjoint_options {
  size_t size;
  int64_t repeated;
  double rounding;  ///< The relative error in the given gradients, if it is more than their type's.
} tolva_adjoint_options;

TOLVA_API tolva_status tolva_eigh(const tolva_tensor* a, const tolva_tensor* w, const tolva_tensor* v,
                                  const tolva_eigh_options* options, const tolva_context* context);
TOLVA_API tolva_status tolva_eigh_ex(const tolva_tensor* a, const tolva_tensor* w, const tolva_tensor* v,
                                     const tolva_tensor* info, const tolva_eigh_options* options,
                                     const tolva_context* context);
TOLVA_API tolva_status tolva_eigvalsh(const tolva_tensor* a, const tolva_tensor* w,
                                      const tolva_eigh_options* options, const tolva_context* context);
TOLVA_API tolva_status tolva_eigh_backward(const tolva_tensor* w, const tolva_tensor* v,
                                           const tolva_tensor* grad_w, const tolva_tensor* grad_v,
                                           const tolva_tensor* grad_a, const tolva_context* context);
TOLVA_API tolva_status tolva_eigh_backward_with(const tolva_tensor* w, const tolva_tensor* v,
                                                const tolva_tensor* grad_w, const tolva_tensor* grad_v,
                                                const tolva_tensor* grad_a,
                                                const tolva_adjoint_options* options,
                                                const tolva_context* context);

TOLVA_API tolva_status tolva_svd_shapes(const tolva_tensor* a, const tolva_svd_options* options,
                                        tolva_shape* u, tolva_shape* s, tolva_shape* vh);
TOLVA_API tolva_status tolva_svd(const tolva_tensor* a, const tolva_tensor* u, const tolva_tensor* s,
                                 const tolva_tensor* vh, const tolva_svd_options* options,
                                 const tolva_context* context);
TOLVA_API tolva_status tolva_svd_ex(const tolva_tensor* a, const tolva_tensor* u, const tolva_tensor* s,
                                    const tolva_tensor* vh, const tolva_tensor* info,
                                    const tolva_svd_options* options, const tolva_context* context);
TOLVA_API tolva_status tolva_svdvals(const tolva_tensor* a, const tolva_tensor* s,
                                     const tolva_svd_options* options, const tolva_context* context);
TOLVA_API tolva_status tolva_svd_backward(const tolva_tensor* a, const tolva_tensor* u, const tolva_tensor* s,
                                          const tolva_tensor* vh, const tolva_tensor* grad_u,
                                          const tolva_tensor* grad_s, const tolva_tensor* grad_vh,
                                          const tolva_tensor* grad_a, const tolva_context* context);
TOLVA_API tolva_status tolva_svd_backward_with(const tolva_tensor* a, const tolva_tensor* u,
                                               const tolva_tensor* s, const tolva_tensor* vh,
                                               const tolva_tensor* grad_u, const tolva_tensor* grad_s,
                                               const tolva_tensor* grad_vh, const tolva_tensor* grad_a,
                                               const tolva_adjoint_options* options,
                                               const tolva_context* context);

/// A square `q` asks for the complete factors. It may be null, and `r` is then the reduced one.
TOLVA_API tolva_status tolva_qr(const tolva_tensor* a, const tolva_tensor* q, const tolva_tensor* r,
                                const tolva_context* context);

// In these `info` may be null. The batches of `a` and `b` broadcast, and `b` holds matrices unless it has one
// mode.
TOLVA_API tolva_status tolva_cholesky(const tolva_tensor* a, const tolva_tensor* factor, int32_t uplo,
                                      const tolva_tensor* info, const tolva_context* context);
TOLVA_API tolva_status tolva_solve(const tolva_tensor* a, const tolva_tensor* b, const tolva_tensor* x,
                                   const tolva_tensor* info, const tolva_context* context);
TOLVA_API tolva_status tolva_solve_triangular(const tolva_tensor* a, const tolva_tensor* b,
                                              const tolva_tensor* x, int32_t uplo, int32_t unit,
                                              const tolva_context* context);
TOLVA_API tolva_status tolva_cholesky_solve(const tolva_tensor* b, const tolva_tensor* factor,
                                            const tolva_tensor* x, int32_t uplo,
                                            const tolva_context* context);
TOLVA_API tolva_status tolva_inv(const tolva_tensor* a, const tolva_tensor* inverse, const tolva_tensor* info,
                                 const tolva_context* context);
TOLVA_API tolva_status tolva_slogdet(const tolva_tensor* a, const tolva_tensor* sign,
                                     const tolva_tensor* logabsdet, const tolva_context* context);

// Functions of (a + a^H) / 2. Unless `floor` is null, smaller eigenvalues are raised to it.
TOLVA_API tolva_status tolva_sqrtmh(const tolva_tensor* a, const tolva_tensor* out, const double* floor,
                                    const tolva_context* context);
TOLVA_API tolva_status tolva_inv_sqrtmh(const tolva_tensor* a, const tolva_tensor* out, const double* floor,
                                        const tolva_context* context);
TOLVA_API tolva_status tolva_logmh(const tolva_tensor* a, const tolva_tensor* out, const double* floor,
                                   const tolva_context* context);
TOLVA_API tolva_status tolva_expmh(const tolva_tensor* a, const tolva_tensor* out, const double* floor,
                                   const tolva_context* context);
TOLVA_API tolva_status tolva_powmh(const tolva_tensor* a, double p, const tolva_tensor* out,
                                   const double* floor, const tolva_context* context);

enum { TOLVA_SQRTMH = 0, TOLVA_INV_SQRTMH = 1, TOLVA_LOGMH = 2, TOLVA_EXPMH = 3, TOLVA_POWMH = 4 };

typedef struct tolva_matrix_function {
  size_t size;
  int64_t kind;
  double p;
  const double* floor;
} tolva_matrix_function;

/// Applies the function, and keeps in `w` and `v` the eigenpairs that its adjoint needs.
TOLVA_API tolva_status tolva_function_forward(const tolva_matrix_function* function, const tolva_tensor* a,
                                              const tolva_tensor* out, const tolva_tensor* w,
                                              const tolva_tensor* v, const tolva_context* context);
TOLVA_API tolva_status tolva_function_backward(const tolva_matrix_function* function, const tolva_tensor* w,
                                               const tolva_tensor* v, const tolva_tensor* grad_out,
                                               const tolva_tensor* grad_a, const tolva_context* context);

TOLVA_API tolva_status tolva_polar(const tolva_tensor* a, const tolva_tensor* q, int32_t rotation,
                                   const tolva_context* context);
/// tolva_polar(), keeping the thin factors that its adjoint needs.
TOLVA_API tolva_status tolva_polar_forward(const tolva_tensor* a, const tolva_tensor* q,
                                           const tolva_tensor* u, const tolva_tensor* s,
                                           const tolva_tensor* vh, int32_t rotation,
                                           const tolva_context* context);
TOLVA_API tolva_status tolva_polar_backward(const tolva_tensor* u, const tolva_tensor* s,
                                            const tolva_tensor* vh, const tolva_tensor* grad_q,
                                            const tolva_tensor* grad_a, const tolva_context* context);

/// Gives the address of a LAPACK routine with 32-bit integers, named as in "dsyevd", or null.
typedef void* (*tolva_lapack_lookup)(const char* routine);
/// Says where large CPU problems find LAPACK. With null, tolva's own solver serves every size.
TOLVA_API void tolva_set_lapack(tolva_lapack_lookup lookup);

// ---- Sparse matrices

typedef struct tolva_sparse_matrix tolva_sparse_matrix;

/// `data` is [entries] for CSR and [entries, r, c] for BSR. `indices` and `indptr` are int32 or int64.
typedef struct tolva_sparse_arrays {
  tolva_tensor data;
  tolva_tensor indices;
  tolva_tensor indptr;
} tolva_sparse_arrays;

/// The result of a product is epilogue(product + bias).
typedef struct tolva_sparse_options {
  size_t size;
  const tolva_tensor* bias;
  const tolva_epilogue* epilogue;
  tolva_dtype dtype;
  int32_t reserved;
} tolva_sparse_options;

enum { TOLVA_NCHW = 0, TOLVA_NHWC = 1 };

/// Copies, checks and inspects the indices. The matrix borrows its values, and reads them at each call.
TOLVA_API tolva_status tolva_sparse_create(const tolva_sparse_arrays* arrays, int64_t rows, int64_t columns,
                                           const tolva_context* context, tolva_sparse_matrix** matrix);
/// Borrows all three arrays and reads none, so neither this nor a product waits for the GPU.
TOLVA_API tolva_status tolva_sparse_create_uninspected(const tolva_sparse_arrays* arrays, int64_t rows,
                                                       int64_t columns, tolva_sparse_matrix** matrix);
// These two share the structure of `a`, which may be destroyed first.
TOLVA_API tolva_status tolva_sparse_transposed(const tolva_sparse_matrix* a, tolva_sparse_matrix** matrix);
TOLVA_API tolva_status tolva_sparse_with_data(const tolva_sparse_matrix* a, const tolva_tensor* data,
                                              tolva_sparse_matrix** matrix);
TOLVA_API void tolva_sparse_destroy(tolva_sparse_matrix* matrix);
TOLVA_API tolva_status tolva_sparse_shape(const tolva_sparse_matrix* a, int64_t* rows, int64_t* columns);
TOLVA_API tolva_status tolva_sparse_nnz(const tolva_sparse_matrix* a, int64_t* nnz);

/// out[i, ...] = sum over k of a[i, k] * x[k, ...].
TOLVA_API tolva_status tolva_sparse_contract(const tolva_sparse_matrix* a, const tolva_tensor* x,
                                             const tolva_tensor* out, const tolva_sparse_options* options,
                                             const tolva_context* context);
/// The temporary bytes of that call of tolva_sparse_contract().
TOLVA_API tolva_status tolva_sparse_workspace_bytes(const tolva_sparse_matrix* a, const tolva_tensor* x,
                                                    const tolva_tensor* out,
                                                    const tolva_sparse_options* options,
                                                    const tolva_context* context, size_t* bytes);
/// a @ x, where `x` is a vector, a matrix or a batch of matrices.
TOLVA_API tolva_status tolva_sparse_matmul(const tolva_sparse_matrix* a, const tolva_tensor* x,
                                           const tolva_tensor* out, const tolva_sparse_options* options,
                                           const tolva_context* context);
/// x @ a.
TOLVA_API tolva_status tolva_sparse_rmatmul(const tolva_tensor* x, const tolva_sparse_matrix* a,
                                            const tolva_tensor* out, const tolva_sparse_options* options,
                                            const tolva_context* context);
/// x @ transpose(w).
TOLVA_API tolva_status tolva_sparse_linear(const tolva_tensor* x, const tolva_sparse_matrix* w,
                                           const tolva_tensor* out, const tolva_sparse_options* options,
                                           const tolva_context* context);
/// The 1x1 convolution with a weight of [output channels, input channels].
TOLVA_API tolva_status tolva_sparse_conv2d(const tolva_tensor* x, const tolva_sparse_matrix* w,
                                           int32_t layout, const tolva_tensor* out,
                                           const tolva_sparse_options* options, const tolva_context* context);
TOLVA_API tolva_status tolva_sparse_add(const tolva_tensor* dense, const tolva_sparse_matrix* a,
                                        const tolva_tensor* out, const tolva_context* context);
TOLVA_API tolva_status tolva_sparse_to_dense(const tolva_sparse_matrix* a, const tolva_tensor* out,
                                             const tolva_context* context);
/// (x @ y) at each stored entry of `a`, in the shape and order of its values.
TOLVA_API tolva_status tolva_sparse_sddmm(const tolva_sparse_matrix* a, const tolva_tensor* x,
                                          const tolva_tensor* y, const tolva_tensor* data,
                                          const tolva_context* context);
TOLVA_API tolva_status tolva_sparse_diagonal(const tolva_sparse_matrix* a, const tolva_tensor* out,
                                             const tolva_context* context);
/// The sums along `*axis`, or of all values if that is null. Integers are added in the type of `out`.
TOLVA_API tolva_status tolva_sparse_sum(const tolva_sparse_matrix* a, const int32_t* axis,
                                        const tolva_tensor* out, const tolva_context* context);
/// Writes the arrays of the transpose.
TOLVA_API tolva_status tolva_sparse_transpose(const tolva_sparse_matrix* a, const tolva_sparse_arrays* out,
                                              const tolva_context* context);

enum { TOLVA_SPARSE_ADD = 0, TOLVA_SPARSE_SUBTRACT = 1, TOLVA_SPARSE_MATMUL = 2 };

/// A CSR matrix with an entry wherever a + b, a - b or a @ b has a term. Its indices are sorted and distinct,
/// and its values are `true`. This waits for a GPU.
TOLVA_API tolva_status tolva_sparse_combined_pattern(int32_t operation, const tolva_sparse_matrix* a,
                                                     const tolva_sparse_matrix* b,
                                                     const tolva_context* context,
                                                     tolva_sparse_matrix** matrix);
/// That result at each entry of `c`, in the order of its values. It may be any CSR matrix with sorted,
/// distinct indices.
TOLVA_API tolva_status tolva_sparse_combine(int32_t operation, const tolva_sparse_matrix* a,
                                            const tolva_sparse_matrix* b, const tolva_sparse_matrix* c,
                                            const tolva_tensor* data, const tolva_context* context);
/// Writes the arrays of `a` row by row.
TOLVA_API tolva_status tolva_sparse_read(const tolva_sparse_matrix* a, const tolva_sparse_arrays* out,
                                         const tolva_context* context);

// ---- Any operation as a value, with its workspace and its derivatives
//
// Only tolva_op_run() reads memory, so elsewhere `data` may be null, which stands for a new and aligned
// array.

typedef struct tolva_op tolva_op;

/// From text such as "eigh(upper=true)", as docs/ops.md lists them, or from what tolva_op_text() gave.
TOLVA_API tolva_status tolva_op_create(const char* text, tolva_op** op);
TOLVA_API void tolva_op_destroy(tolva_op* op);
/// With a format version, so that it may be stored.
TOLVA_API tolva_status tolva_op_text(const tolva_op* op, char* buffer, size_t capacity, size_t* length);

TOLVA_API tolva_status tolva_op_result_count(const tolva_op* op, size_t count, const tolva_tensor* operands,
                                             size_t* result_count);
TOLVA_API tolva_status tolva_op_result(const tolva_op* op, size_t count, const tolva_tensor* operands,
                                       size_t index, tolva_dtype* dtype, tolva_shape* shape);
/// The temporary bytes of tolva_op_run() for arrays that are laid out and aligned as these are.
TOLVA_API tolva_status tolva_op_workspace_bytes(const tolva_op* op, size_t count,
                                                const tolva_tensor* operands, size_t result_count,
                                                const tolva_tensor* results, size_t* bytes);
TOLVA_API tolva_status tolva_op_run(const tolva_op* op, size_t count, const tolva_tensor* operands,
                                    size_t result_count, const tolva_tensor* results,
                                    const tolva_context* context);

/// `followed`, `wanted` and `given` have a byte for each operand or result, which is 0 for no. Null is yes
/// for all.
TOLVA_API tolva_status tolva_op_for_derivatives(const tolva_op* op, size_t count,
                                                const tolva_tensor* operands, const uint8_t* followed,
                                                tolva_op** forward);
/// From the gradients of the `given` results to those of the `wanted` operands.
TOLVA_API tolva_status tolva_op_vjp(const tolva_op* op, size_t count, const tolva_tensor* operands,
                                    const uint8_t* wanted, const uint8_t* given, tolva_op** derivative);
/// From the tangents of the `given` operands to those of the results.
TOLVA_API tolva_status tolva_op_jvp(const tolva_op* op, size_t count, const tolva_tensor* operands,
                                    const uint8_t* given, tolva_op** derivative);
/// For each operand of a derivative, its place in this list: the original's operands, its results, and then a
/// gradient for every result or a tangent for every operand. The array belongs to the handle.
TOLVA_API tolva_status tolva_op_sources(const tolva_op* derivative, const int32_t** sources, size_t* length);
/// For each result of a derivative, the operand whose gradient or the result whose tangent it is. The others
/// are 0.
TOLVA_API tolva_status tolva_op_targets(const tolva_op* derivative, const int32_t** targets, size_t* length);
/// Maps over axis `axes[i]` of operand i, or over none if that is negative. It is the first axis of each
/// result.
TOLVA_API tolva_status tolva_op_batch(const tolva_op* op, size_t count, const int32_t* axes,
                                      tolva_op** batched);

#ifdef __cplusplus
}
#endif

#endif
