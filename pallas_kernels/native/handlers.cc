// What XLA calls. Each op's native.py checks the shapes and dtypes, and passes an empty array for one that is absent.
#include "attention.h"
#include "lightning.h"
#include "product.h"
#include "selection.h"

using Buffer = ffi::AnyBuffer;
using Integers = ffi::Buffer<Type::S32>;
using Numbers = ffi::Buffer<Type::F32>;

template <typename Run>
static ffi::Error with_weight_format(Buffer values, const Run& run) {
  switch (values.element_type()) {
    case Type::F32: run(Float32()); break;
    case Type::BF16: run(BFloat16()); break;
    case Type::F16: run(Float16()); break;
    case Type::F8E4M3FN: run(E4M3()); break;
    case Type::U8: run(E2M1()); break;
    case Type::U16: run(Int4()); break;
    default: return ffi::Error::InvalidArgument("the weights have a dtype that the CPU kernels do not read");
  }
  return ffi::Error::Success();
}

template <typename Run>
static ffi::Error with_page_format(Buffer pages, const Run& run) {
  switch (pages.element_type()) {
    case Type::F32: run(Float32()); break;
    case Type::U16:  // See `storage_dtype`.
    case Type::BF16: run(BFloat16()); break;
    case Type::F16: run(Float16()); break;
    case Type::F8E4M3FN: run(Unscaled<E4M3>()); break;
    default: return ffi::Error::InvalidArgument("the pages have a dtype that the CPU kernels do not read");
  }
  return ffi::Error::Success();
}

// `like` is empty, and has the dtype that x is rounded to. `room` takes x as it is arranged.
static ffi::Error product(ffi::ThreadPool pool, Buffer x, Buffer like, Buffer choices, ffi::RemainingArgs weights,
                          float alpha, float limit, float offset, ffi::Result<Buffer> out, ffi::Result<Buffer> room) {
  auto part = [&](size_t index) { return *weights.get<Buffer>(index); };
  Weight first = {part(0), part(1), part(2), part(3)}, up = {part(4), part(5), part(6), part(7)};
  return with_weight_format(first.values, [&](auto format) {
    multiply<decltype(format)>(pool, x, choices, first, up, {alpha, limit, offset}, like.element_type(), *out, *room);
  });
}

static ffi::Error attention(ffi::ThreadPool pool, Buffer q, Buffer keys, Buffer values, Buffer key_scales,
                            Buffer value_scales, Buffer table, Buffer rows, Integers begins, Integers ends,
                            Buffer blocks, int64_t block_size, ffi::Result<Numbers> out) {
  return with_page_format(keys, [&](auto format) {
    attend<decltype(format)>(pool, q, {keys, key_scales, table, rows}, {values, value_scales, table, rows},
                             begins.typed_data(), ends.typed_data(), blocks, block_size, out->typed_data());
  });
}

static ffi::Error selection(ffi::ThreadPool pool, Buffer q, Buffer keys, Buffer table, Buffer rows, Integers positions,
                            int64_t block_size, int64_t top_blocks, int64_t init_blocks, int64_t local_blocks,
                            ffi::Result<Integers> out) {
  return with_page_format(keys, [&](auto format) {
    select<decltype(format)>(pool, q, {keys, keys, table, rows}, positions.typed_data(),
                             {block_size, top_blocks, init_blocks, local_blocks}, out->typed_data());
  });
}

// `states` is the same memory as the argument that has no name.
static ffi::Error lightning(ffi::ThreadPool pool, Numbers q, Numbers k, Numbers v, Numbers shrink, Buffer,
                            Integers initial, Integers final, ffi::Result<Buffer> out, ffi::Result<Buffer> states) {
  advance(pool, q.typed_data(), k.typed_data(), v.typed_data(), shrink.typed_data(), initial.typed_data(),
          final.typed_data(), *states, *out);
  return ffi::Error::Success();
}

static auto on_pool() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>(); }

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(minimax_jax_product, product,
    on_pool().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().RemainingArgs()
        .Attr<float>("alpha").Attr<float>("limit").Attr<float>("offset").Ret<Buffer>().Ret<Buffer>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(minimax_jax_attention, attention,
    on_pool().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>()
        .Arg<Integers>().Arg<Integers>().Arg<Buffer>().Attr<int64_t>("block_size").Ret<Numbers>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(minimax_jax_selection, selection,
    on_pool().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Arg<Integers>()
        .Attr<int64_t>("block_size").Attr<int64_t>("top_blocks").Attr<int64_t>("init_blocks")
        .Attr<int64_t>("local_blocks").Ret<Integers>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(minimax_jax_lightning, lightning,
    on_pool().Arg<Numbers>().Arg<Numbers>().Arg<Numbers>().Arg<Numbers>().Arg<Buffer>().Arg<Integers>().Arg<Integers>()
        .Ret<Buffer>().Ret<Buffer>());
#pragma GCC visibility pop
