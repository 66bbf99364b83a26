// The few entries of ONNX Runtime's C interface that the operator calls. The interface is a table
// of functions that only grows. tests/kernels/test_ort_api.py holds these against its header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ort {

constexpr uint32_t kVersion = 17;
constexpr int kInvalidArgument = 2;
constexpr int kFloat = 1, kUint8 = 2, kInt64 = 7, kFloat16 = 10;
constexpr int kRequired = 0;

struct Status;
struct Options;
struct Domain;
struct Info;
struct Context;
struct Value;
struct Shape;
struct CustomOp;

// Each one's place in the table, its name, and its type.
#define ASSAY_ORT_ENTRIES(X)                                                                       \
    X(0, CreateStatus, Status *(int, const char *))                                                \
    X(26, CreateCustomOpDomain, Status *(const char *, Domain **))                                 \
    X(27, CustomOpDomain_Add, Status *(Domain *, const CustomOp *))                                \
    X(28, AddCustomOpDomain, Status *(Options *, Domain *))                                        \
    X(51, GetTensorMutableData, Status *(const Value *, void **))                                  \
    X(60, GetTensorElementType, Status *(const Shape *, int *))                                    \
    X(61, GetDimensionsCount, Status *(const Shape *, size_t *))                                   \
    X(62, GetDimensions, Status *(const Shape *, int64_t *, size_t))                               \
    X(65, GetTensorTypeAndShape, Status *(const Value *, Shape **))                                \
    X(86, KernelInfoGetAttribute_int64, Status *(const Info *, const char *, int64_t *))           \
    X(90, KernelContext_GetInput, Status *(const Context *, size_t, const Value **))               \
    X(91, KernelContext_GetOutput, Status *(Context *, size_t, const int64_t *, size_t, Value **)) \
    X(99, ReleaseTensorTypeAndShapeInfo, void(Shape *))                                            \
    X(101, ReleaseCustomOpDomain, void(Domain *))                                                  \
    X(237, HasSessionConfigEntry, Status *(const Options *, const char *, int *))                  \
    X(238, GetSessionConfigEntry, Status *(const Options *, const char *, char *, size_t *))       \
    X(249, KernelInfoGetConstantInput_tensor,                                                      \
      Status *(const Info *, size_t, int *, const Value **))                                       \
    X(274, KernelContext_ParallelFor,                                                              \
      Status *(const Context *, void (*)(void *, size_t), size_t, size_t, void *))

class Api {
    template <class Function> using Pointer = Function *;
    using Entry = void (*)();

  public:
#define ASSAY_ORT_CALL(index, name, ...)                                                           \
    template <class... Arguments> auto name(Arguments... arguments) const {                        \
        const Entry entry = reinterpret_cast<const Entry *>(this)[index];                          \
        return reinterpret_cast<Pointer<__VA_ARGS__>>(entry)(arguments...);                        \
    }
    ASSAY_ORT_ENTRIES(ASSAY_ORT_CALL)
#undef ASSAY_ORT_CALL
};

struct ApiBase {
    const Api *(*GetApi)(uint32_t);
};

// As far as version 17 reads it.
struct CustomOp {
    uint32_t version;
    void *CreateKernel;
    const char *(*GetName)(const CustomOp *);
    const char *(*GetExecutionProviderType)(const CustomOp *);
    int (*GetInputType)(const CustomOp *, size_t);
    size_t (*GetInputTypeCount)(const CustomOp *);
    int (*GetOutputType)(const CustomOp *, size_t);
    size_t (*GetOutputTypeCount)(const CustomOp *);
    void *KernelCompute;
    void (*KernelDestroy)(void *);
    int (*GetInputCharacteristic)(const CustomOp *, size_t);
    int (*GetOutputCharacteristic)(const CustomOp *, size_t);
    int (*GetInputMemoryType)(const CustomOp *, size_t);
    void *GetVariadicInputMinArity;
    void *GetVariadicInputHomogeneity;
    void *GetVariadicOutputMinArity;
    void *GetVariadicOutputHomogeneity;
    Status *(*CreateKernelV2)(const CustomOp *, const Api *, const Info *, void **);
    Status *(*KernelComputeV2)(void *, Context *);
    void *InferOutputShapeFn;
    int (*GetStartVersion)(const CustomOp *);
    int (*GetEndVersion)(const CustomOp *);
};

} // namespace ort
