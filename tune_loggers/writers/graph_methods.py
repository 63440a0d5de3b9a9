"""The methods of `SummaryWriter` for graphs: of torch, TensorFlow, Keras and ONNX, or from plain nodes."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorboardX
from tensorboard.compat.proto import graph_pb2, node_def_pb2
from tensorboard.compat.tensorflow_stub import dtypes
from tensorboardX.proto.event_pb2 import Event

from tune_loggers.core.options import suggestion
from tune_loggers.writers.run_writer import RunWriter


class GraphMethods(tensorboardX.SummaryWriter):
    _main: RunWriter
    _nodes: RawGraph
    _graphs = 0

    def add_onnx_graph(self, onnx_model_file: Any = None, prototxt: Any = None) -> None:
        """The graph of an ONNX model. It needs the ``onnx`` package.

        Args:
            onnx_model_file: The model's path.
            prototxt: torch's name for the same argument.
        """
        if (onnx_model_file is None) == (prototxt is None):
            raise TypeError("add_onnx_graph takes the path of one model.")
        super().add_onnx_graph(onnx_model_file or prototxt)

    def add_graph(
        self, model: Any, input_to_model: Any = None, verbose: bool = False, use_strict_trace: bool = True
    ) -> None:
        """A model's graph.

        Args:
            model: A torch module, Keras model, ``tf.function`` or ``GraphDef``.
            input_to_model: An example input. A tuple is several arguments.
            verbose: Print a torch module's graph.
            use_strict_trace: Passed to ``torch.jit.trace`` as ``strict``.
        """
        graph = _tensorflow_graph(model, input_to_model)
        if graph is None:
            if not hasattr(model, "state_dict"):
                raise TypeError(f"add_graph takes a torch module, Keras model, tf.function or GraphDef, not {model!r}.")
            from torch.utils.tensorboard._pytorch_graph import graph as trace

            graph = trace(model, input_to_model, verbose, use_strict_trace)[0].SerializeToString()
        self._add_graph_def(graph)

    def _add_graph_def(self, graph: bytes) -> None:
        # At rising steps, since TensorBoard's two loaders disagree on which graph of one step to show.
        self._main.add_event(Event(graph_def=graph), self._graphs)
        self._graphs += 1

    def add_node_raw(
        self,
        name: str,
        op: str = "UnSpecified",
        input: str | Iterable[str] | None = None,
        outputshape: Sequence[int | None] | None = None,
        dtype: Any = None,
        attributes: Any = None,
    ) -> None:
        """Add a node to the graph that `add_graph_by_node_raw_list` writes.

        Args:
            name: Its name, in which slashes make groups.
            op: The name of its operation.
            input: The names of the nodes that feed it.
            outputshape: The shape of its output, with None for an unknown size.
            dtype: The type of its output.
            attributes: A mapping, or one text.
        """
        self._nodes.add(name, op, input, outputshape, dtype)
        if attributes is not None:
            self._nodes.set_attributes(name, attributes)

    def add_node_raw_name_suffix(self, name: str, suffix: str) -> None:
        """Lengthen a node's name, in the edges to it too. It still answers to its earlier names.

        Args:
            name: A name of the node.
            suffix: What to put after its present name.
        """
        self._nodes.add_suffix(name, suffix)

    def add_node_raw_attributes(self, name: str, attributes: Any) -> None:
        """Set a node's attributes.

        Args:
            name: A name of the node.
            attributes: A mapping, or one text.
        """
        self._nodes.set_attributes(name, attributes)

    def add_graph_by_node_raw_list(self) -> None:
        """Write the nodes added so far as the graph, and start a new list."""
        self._add_graph_def(self._nodes.serialize())
        self._nodes = RawGraph()


class RawGraph:
    """Nodes by name. A renamed node answers to its earlier names too, until another node takes them."""

    def __init__(self) -> None:
        self._nodes: dict[str, Any] = {}
        self._by_earlier_name: dict[str, Any] = {}
        # The nodes that may have an edge to a name, so that a renaming need not visit all others.
        self._consumers: defaultdict[str, list[Any]] = defaultdict(list)

    def add(self, name: str, op: str, inputs: str | Iterable[str] | None, shape: Any, dtype: Any) -> None:
        if name in self._nodes:
            raise ValueError(f"There is already a node named {name!r}.")
        node = node_def_pb2.NodeDef(name=name, op=op, input=[inputs] if isinstance(inputs, str) else inputs)
        if shape is not None:
            dimensions = node.attr["_output_shapes"].list.shape.add().dim
            for size in shape:
                dimensions.add(size=-1 if size is None else int(size))
        if dtype is not None:
            text = getattr(dtype, "name", None) or getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
            try:
                node.attr["dtype"].type = dtypes.as_dtype(dtype if isinstance(dtype, int) else text).as_datatype_enum
            except (TypeError, KeyError):
                node.attr["dtype"].s = text.encode()
        self._nodes[name] = node
        for edge in node.input:  # "a:1" may mean a node "a:1" or an output of "a", so note both.
            for source in {edge, edge.removeprefix("^"), edge.removeprefix("^").rpartition(":")[0]}:
                self._consumers[source].append(node)

    def set_attributes(self, name: str, attributes: Any) -> None:
        node = self._node(name)
        for key, value in (attributes if isinstance(attributes, Mapping) else {"attributes": attributes}).items():
            node.attr[str(key)].s = str(value).encode()

    def add_suffix(self, name: str, suffix: str) -> None:
        node = self._node(name)
        name, new_name = node.name, node.name + suffix
        if new_name != name and new_name in self._nodes:
            raise ValueError(f"There is already a node named {new_name!r}.")
        for other in {id(other): other for other in self._consumers.pop(name, ())}.values():
            for index, edge in enumerate(other.input):
                if self._source(edge) == name:
                    other.input[index] = edge.replace(name, new_name, 1)
            self._consumers[new_name].append(other)
        node.name = new_name
        self._nodes[new_name] = self._by_earlier_name[name] = self._nodes.pop(name)

    def serialize(self) -> bytes:
        if not self._nodes:
            raise ValueError("There is no graph to write: call add_node_raw() first.")
        for node in self._nodes.values():
            for index, edge in enumerate(node.input):
                source = self._source(edge)
                present_name = self._node(source, f", which {node.name!r} takes as input").name
                node.input[index] = edge.replace(source, present_name, 1)
        return bytes(graph_pb2.GraphDef(node=self._nodes.values(), versions={"producer": 22}).SerializeToString())

    def _source(self, edge: str) -> str:
        """An edge's source node. The edge may name an output (``node:1``) or be a control edge (``^node``)."""
        name, _, output = edge.removeprefix("^").rpartition(":")
        if edge in self._nodes or edge in self._by_earlier_name:
            return edge
        return name if name and output.isdigit() else edge.removeprefix("^")

    def _node(self, name: str, context: str = "") -> Any:
        node = self._nodes.get(name, self._by_earlier_name.get(name))
        if node is None:
            raise ValueError(f"There is no node named {name!r}{context}.{suggestion(name, self._nodes)}")
        return node


def _tensorflow_graph(model: Any, inputs: Any) -> bytes | None:
    """The serialised graph of a GraphDef, ``tf.Graph``, ``tf.function`` or Keras model; otherwise None."""
    if getattr(getattr(model, "DESCRIPTOR", None), "name", "") == "GraphDef":  # Four packages have this class.
        return bytes(model.SerializeToString())
    arguments = () if inputs is None else inputs if isinstance(inputs, tuple) else (inputs,)
    keras, tf = sys.modules.get("keras"), sys.modules.get("tensorflow")
    if tf is None:
        return None
    if keras and isinstance(model, keras.Model) and not hasattr(model, "_modules"):  # unless it is also torch's
        model = _keras_function(tf, model, inputs)
    elif hasattr(model, "get_concrete_function"):
        if inputs is None and model.input_signature is None and model.function_spec.fullargspec.args:
            raise ValueError("A tf.function needs example inputs: add_graph(function, inputs).")
        model = model.get_concrete_function(*arguments)
    graph = model.graph if isinstance(model, tf.types.experimental.ConcreteFunction) else model
    return bytes(graph.as_graph_def(add_shapes=True).SerializeToString()) if isinstance(graph, tf.Graph) else None


def _keras_function(tf: Any, model: Any, inputs: Any) -> Any:
    if inputs is None:
        if not getattr(model, "inputs", None):
            raise ValueError("This Keras model has no known inputs; give an example: add_graph(model, inputs).")
        symbolic = model.input if len(model.inputs) > 1 else model.inputs[0]
        inputs = tf.nest.map_structure(lambda tensor: tf.TensorSpec(tensor.shape, tensor.dtype), symbolic)
    return tf.function(lambda x: model(x), autograph=False).get_concrete_function(inputs)  # noqa: PLW0108
