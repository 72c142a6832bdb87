#include "interop/matching.hpp"

namespace bindings {

sc::cast_type cast_type_of(const py::dtype& dtype) {
  using enum sc::cast_type;
  if (dtype.kind() == 'u' && dtype.itemsize() == 1) return uint8;
  // By their names, so that bfloat16 comes last: looking it up imports ml_dtypes, which is slow.
  for (const auto& [name, type] :
       {std::pair{"float32", float32}, {"float16", float16}, {"float64", float64}}) {
    if (same_dtype(dtype, to_dtype(py::str{name}))) return type;
  }
  const bool is_bfloat16 =
      dtype.itemsize() == 2 && same_dtype(dtype, to_dtype(py::str{"bfloat16"}));
  return is_bfloat16 ? bfloat16 : none;
}

casting to_casting(py::handle cast) {
  return cast && to_bool(cast, {"cast"}) ? casting::on : casting::off;
}

std::optional<std::string> dtype_mismatch(const operand& dst, const operand& src, casting cast) {
  if (same_dtype(dst.type.dtype, src.type.dtype)) return {};
  const char* remedy = "convert it first, or view one side as bytes";
  if (cast != casting::not_offered && cast_type_of(dst.type.dtype) > sc::cast_type::uint8 &&
      cast_type_of(src.type.dtype) != sc::cast_type::none) {
    if (cast == casting::on) return {};
    remedy = "pass cast=True, or convert it first";
  } else if (cast == casting::on) {
    remedy = "convert it first: cast is for float64, float32, float16 and bfloat16, and from uint8";
  }
  return message(src.name, " has dtype ", py::str{src.type.dtype}.cast<std::string>(), " but ",
                 dst.name, " has ", py::str{dst.type.dtype}.cast<std::string>(), "; ", remedy);
}

std::optional<std::string> shape_mismatch(const operand& dst, const operand& src) {
  if (dst.type.shape == src.type.shape) return {};
  return message(src.name, " has shape ", shown(to_tuple(src.type.shape)), " (", src.type.nbytes(),
                 " bytes) but ", dst.name, " has ", shown(to_tuple(dst.type.shape)), " (",
                 dst.type.nbytes(), " bytes); reshape or slice one to match");
}

void require_same_dtype(const operand& dst, const operand& src) {
  if (const auto text = dtype_mismatch(dst, src, casting::not_offered))
    raise(PyExc_TypeError, *text);
}

void require_match(const operand& dst, const operand& src, casting cast) {
  if (cast != casting::on && (dst.plain_bytes() || src.plain_bytes())) return;
  if (const auto text = dtype_mismatch(dst, src, cast)) raise(PyExc_TypeError, *text);
  if (const auto text = shape_mismatch(dst, src)) raise(PyExc_ValueError, *text);
}

void set_casts(sc::view& to, sc::view& from, const operand& dst, const operand& src) {
  if (same_dtype(dst.type.dtype, src.type.dtype)) return;
  to.cast_as = cast_type_of(dst.type.dtype);
  from.cast_as = cast_type_of(src.type.dtype);
}

void view_pairs::complete(std::size_t position, operand& dst, operand& src, casting cast) {
  if (cast == casting::on) set_casts(dsts[position], srcs[position], dst, src);
  if (const auto parts = written_parts(dst); !parts.empty()) {
    dsts[position] = srcs[position] = {};
    add_parts(dst, src, parts);
  }
}

}  // namespace bindings
