from typing import Any

import torch
from torch import Tensor

from .._library import native
from .register import register_fake
from .search import real_dtype

# Those of both operators, in order.
_ARGUMENTS = [
    each.name for each in torch.ops.spatial_hash._neighbor_reduce_backward.default._schema.arguments
]
_FIELDS = ["points", "queries", "values", "query_values", "params", "query_cells", "upstream"]


@register_fake("spatial_hash::_neighbor_reduce")
def _neighbor_reduce(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    given = dict(zip(_ARGUMENTS, arguments, strict=False))
    points, (floats, integers) = given["points"], native.pair_function_outputs(given["program"])
    rows = (points if given["queries"] is None else given["queries"]).shape[0]
    return (
        points.new_empty(rows, floats, dtype=real_dtype(points)),
        points.new_empty(rows, integers, dtype=torch.int64),
        points.new_empty(rows, 0 if given["reduce"] == "sum" else floats, dtype=torch.int64),
    )


@register_fake("spatial_hash::_neighbor_reduce_backward")
def _neighbor_reduce_backward(*arguments: Any) -> Tensor:
    given = dict(zip(_ARGUMENTS, arguments, strict=False))
    wanted = zip(_FIELDS, given.get("wanted_again") or given["wanted"], strict=True)
    length = sum(given[field].numel() for field, flag in wanted if flag == "1")
    result: Tensor = given["points"].new_empty(length, dtype=real_dtype(given["points"]))
    return result
