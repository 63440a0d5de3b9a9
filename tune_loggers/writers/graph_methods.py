"""The methods of `SummaryWriter` for graphs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import tensorboardX
from tensorboardX.proto.event_pb2 import Event

from tune_loggers.writers.graphs import RawGraph, tensorflow_graph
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
        graph = tensorflow_graph(model, input_to_model)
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
