#include "bindings/tensorflow/ops.h"

#include <limits>
#include <memory>

#include "bindings/tensorflow/kernels.h"

namespace hvd::tf {
namespace {

struct DeleteShape {
  void operator()(Shape* shape) const { api.DeleteShapeHandle(shape); }
};
using OwnedShape = std::unique_ptr<Shape, DeleteShape>;

// The number of ranks is not known until the graph runs, and so no count of rows is.
void infer_shapes(Kind kind, ShapeContext* context) {
  const Checked call;
  if (kind == Kind::kJoin) {
    const OwnedShape scalar(api.ShapeInferenceContextScalar(context));
    call(api.ShapeInferenceContextSetOutput, context, 0, scalar.get());
    return;
  }
  const OwnedShape any_rows(api.ShapeInferenceContextVectorFromSize(context, ~size_t{0}));
  const int count =
      kind == Kind::kAlltoall ? 1 : static_cast<int>(api.ShapeInferenceContextNumInputs(context));
  for (int index = 0; index < count; ++index) {
    const OwnedShape shape(api.NewShapeHandle());
    call(api.ShapeInferenceContextGetInput, context, index, shape.get());
    if (kind != Kind::kAllreduce && kind != Kind::kBroadcast) {
      const OwnedShape row(api.NewShapeHandle());
      call(api.ShapeInferenceContextSubshape, context, shape.get(), 1,
           std::numeric_limits<int64_t>::max(), row.get());
      call(api.ShapeInferenceContextConcatenateShapes, context, any_rows.get(), row.get(),
           shape.get());
    }
    call(api.ShapeInferenceContextSetOutput, context, index, shape.get());
  }
  if (kind == Kind::kAllgather || kind == Kind::kAlltoall) {
    call(api.ShapeInferenceContextSetOutput, context, count, any_rows.get());
  }
}

template <typename Kernel, auto... kArguments>
void* create(Construction* construction) {
  try {
    return new Kernel(kArguments..., Attributes(construction));
  } catch (const std::exception& error) {
    api.OpKernelConstruction_Failure(construction, Checked().from(error));
    return nullptr;
  }
}

template <typename Kernel>
void destroy(void* kernel) {
  delete static_cast<Kernel*>(kernel);
}

// The C API passes no data to these two, so each kind has its own.
struct Callbacks {
  InferShapes* infer_shapes;
  Create* create;
};

template <Kind kKind>
constexpr Callbacks kCallbacks{.infer_shapes =
                                   [](ShapeContext* context, Status* status) {
                                     try {
                                       infer_shapes(kKind, context);
                                     } catch (const std::exception& error) {
                                       api.SetStatus(status, Code::kInvalidArgument, error.what());
                                     }
                                   },
                               .create = create<CollectiveKernel, kKind>};

Callbacks callbacks_for(std::optional<Kind> kind) {
  if (!kind) return {kCallbacks<Kind::kJoin>.infer_shapes, create<QueryKernel>};
  if (kind == Kind::kAllreduce) return kCallbacks<Kind::kAllreduce>;
  if (kind == Kind::kAllgather) return kCallbacks<Kind::kAllgather>;
  if (kind == Kind::kBroadcast) return kCallbacks<Kind::kBroadcast>;
  if (kind == Kind::kAlltoall) return kCallbacks<Kind::kAlltoall>;
  if (kind == Kind::kReducescatter) return kCallbacks<Kind::kReducescatter>;
  if (kind == Kind::kJoin) return kCallbacks<Kind::kJoin>;
  throw std::invalid_argument("this kind of collective has no op");
}

void compute_collective(void* kernel, Context* context, DoneCallback* done) {
  static_cast<const CollectiveKernel*>(kernel)->compute(context, done);
}

void compute_query(void* kernel, Context* context) {
  static_cast<const QueryKernel*>(kernel)->compute(context);
}

}  // namespace

void register_op(const OpDefinition& definition, std::optional<Kind> kind) {
  const Checked call;
  const Callbacks callbacks = callbacks_for(kind);
  const char* const name = definition.name.c_str();
  OpBuilder* const op = api.NewOpDefinitionBuilder(name);
  for (const auto& text : definition.inputs) api.OpDefinitionBuilderAddInput(op, text.c_str());
  for (const auto& text : definition.outputs) api.OpDefinitionBuilderAddOutput(op, text.c_str());
  for (const auto& text : definition.attributes) api.OpDefinitionBuilderAddAttr(op, text.c_str());
  // Or TensorFlow would fold, merge and prune it.
  api.OpDefinitionBuilderSetIsStateful(op, true);
  api.OpDefinitionBuilderSetShapeInferenceFunction(op, callbacks.infer_shapes);
  call(api.RegisterOpDefinition, op);
  call(api.RegisterKernelBuilder, name,
       kind ? api.NewAsyncKernelBuilder(name, "CPU", callbacks.create, compute_collective,
                                        destroy<CollectiveKernel>)
            : api.NewKernelBuilder(name, "CPU", callbacks.create, compute_query,
                                   destroy<QueryKernel>));
}

}  // namespace hvd::tf
