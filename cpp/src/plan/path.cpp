#include "plan/path.hpp"

namespace streamcopy::detail {

void refuse_partly_pinned(path chosen, bool capturing, const memory_facts& dst,
                          const memory_facts& src, operand_name dst_name, operand_name src_name) {
  if (!capturing || !(dst.partly_pinned || (src.partly_pinned && chosen == path::direct))) return;
  refuse(dst.partly_pinned ? dst_name : src_name, " is only partly registered with CUDA, or only ",
         "for reading, which a graph cannot copy; register all of it, or none");
}

}  // namespace streamcopy::detail
