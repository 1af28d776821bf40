"""`GraphBuilder`, which collects the nodes of an ONNX graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from eadnet.errors import require_extra

with require_extra("onnx"):
    import onnx
    from onnx import helper, numpy_helper

OPSET = 17
IR_VERSION = 8

Dimensions = Sequence[int | str]
"""A tensor's shape. A string names a dynamic dimension."""


class GraphBuilder:
    """Each `add_` method returns the name of the value that it defines."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []

    def add_input(self, name: str, dtype: DTypeLike, shape: Dimensions) -> str:
        self._inputs.append(helper.make_tensor_value_info(name, _to_onnx_type(dtype), shape))
        return name

    def add_node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{operator}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def add_constant(self, values: ArrayLike, dtype: DTypeLike = np.float32) -> str:
        name = f"constant_{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def add_integers(self, *values: int) -> str:
        return self.add_constant(values, np.int64)

    def add_cast(self, value: str, dtype: DTypeLike) -> str:
        return self.add_node("Cast", value, to=_to_onnx_type(dtype))

    def add_dimensions(self, value: str, start: int, stop: int) -> str:
        """Add the dimensions [start, stop) of the shape that `value` has at run time."""
        shape = self.add_node("Shape", value)
        return self.add_node("Slice", shape, self.add_integers(start), self.add_integers(stop))

    def build(self, name: str, dtype: DTypeLike, shape: Dimensions) -> onnx.ModelProto:
        """Return the model whose only output, `name`, is the value of the last node."""
        self._nodes[-1].output[0] = name
        output = helper.make_tensor_value_info(name, _to_onnx_type(dtype), shape)
        graph = helper.make_graph(self._nodes, "eadnet", self._inputs, [output], self._constants)
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="eadnet"
        )


def _to_onnx_type(dtype: DTypeLike) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
