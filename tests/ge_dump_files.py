"""Writes dumps as GE does. It shares no code with graphsdk's reader, and does not use onnx."""

import json
import os
import struct
from pathlib import Path

WORLD = "hccl_world_group"
PORTS_IN_JSON = 20


def quoted(value):
    data = value.encode() if isinstance(value, str) else value
    return '"' + "".join(chr(b) if 32 <= b < 127 and chr(b) not in "\"'\\" else f"\\{b:03o}" for b in data) + '"'


def block(name, lines):
    return [f"{name} {{", *(f"  {line}" for line in lines), "}"]


def attribute(name, value):
    """GE's schema is proto3, so it prints no zero and no empty string."""
    if isinstance(value, list):
        fields = [*(f"ints: {item}" for item in value), "type: INTS"]
    elif isinstance(value, int):
        fields = [f"i: {value}", "type: INT"] if value else ["type: INT"]
    else:
        fields = [f"s: {quoted(value)}", "type: STRING"] if value else ["type: STRING"]
    return block("attribute", [f"name: {quoted(name)}", *fields])


def descriptors(side, types):
    found = [(f"{side}_desc_nums", len(types))]
    for port, (dtype, shape) in enumerate(types):
        fields = {"dtype": dtype, "shape": list(shape), "origin_dtype": dtype, "layout": "ND", "size": 0}
        if len(types) >= PORTS_IN_JSON:
            found.append((f"{side}_desc_{port}", json.dumps(fields)))
        else:
            found += [(f"{side}_desc_{field}:{port}", value) for field, value in fields.items()]
    return found


class Node:
    def __init__(self, name, op, inputs, outputs, after, stream, attrs):
        self.name, self.op, self.inputs, self.outputs = name, op, inputs, outputs
        self.after, self.stream, self.attrs = after, stream, attrs

    def lines(self, number, level, inferred, read, awaited):
        lines = [f"input: {quoted(f'{node.name}:0')}" for node in self.inputs] or ['input: ""'] * (self.op == "Data")
        lines += [f"input: {quoted(f'{node.name}:-1')}" for node in self.after]
        ports = [port for port, users in ((0, read), (-1, awaited)) if self in users]
        lines += [f"output: {quoted(f'{self.name}:{port}')}" for port in ports]
        lines += [f"name: {quoted(self.name)}", f'op_type: "ge:{self.op}"']
        if level == 3:
            return lines
        inputs, outputs = [node.outputs[0] for node in self.inputs], self.outputs
        if not inferred and self.op not in ("Data", "Const"):
            inputs, outputs = [("DT_FLOAT", [])] * len(inputs), [("DT_FLOAT", [])] * len(outputs)
        own = [
            (name, value)
            for name, value in self.attrs.items()
            if level == 1 or not isinstance(value, str | bytes) or name.startswith("value_desc")
        ]
        bookkeeping = [("id", number), ("stream_id", self.stream), ("is_input_const", []), ("is_input_const", [0])]
        attributes = [*own, *descriptors("input", inputs), *descriptors("output", outputs), *bookkeeping]
        return lines + [line for pair in sorted(attributes, key=lambda pair: pair[0]) for line in attribute(*pair)]


class GeGraph:
    def __init__(self, name="graph"):
        self.name, self.nodes, self.subgraphs = name, [], []

    def add(self, op, inputs=(), *, outputs=None, after=(), stream=0, name=None, **attrs):
        outputs = [node.outputs[0] for node in inputs] if outputs is None else outputs
        name = name or f"{op}_{sum(node.op == op for node in self.nodes)}"
        self.nodes.append(Node(name, op, inputs, outputs, after, stream, attrs))
        return self.nodes[-1]

    def data(self, *shape, dtype="DT_FLOAT16"):
        return self.add("Data", outputs=[(dtype, shape)])

    def const(self, values):
        described = {"value_desc_dtype": "DT_INT64", "value_desc_shape": [len(values)]}
        data = struct.pack(f"<{len(values)}q", *values)
        return self.add("Const", outputs=[("DT_INT64", [len(values)])], value_data=data, **described)

    def all_reduce(self, *shape, dtype="DT_FLOAT16", group=WORLD, reduction="sum", **options):
        return self.add("HcomAllReduce", [self.data(*shape, dtype=dtype)], group=group, reduction=reduction, **options)

    def all_gather(self, *shape, rank_size, group=WORLD, **options):
        outputs = [("DT_FLOAT16", [shape[0] * rank_size, *shape[1:]])]
        x = self.data(*shape)
        return self.add("HcomAllGather", [x], outputs=outputs, group=group, rank_size=rank_size, **options)

    def send(self, *shape, to, tag=0, group=WORLD, **options):
        return self.add("HcomSend", [self.data(*shape)], outputs=[], group=group, dest_rank=to, sr_tag=tag, **options)

    def receive(self, *shape, source, tag=0, group=WORLD, **options):
        attrs = {"group": group, "src_rank": source, "sr_tag": tag, "shape": list(shape)}
        return self.add("HcomReceive", outputs=[("DT_FLOAT16", shape)], **attrs, **options)

    def subgraph(self, name):
        self.subgraphs.append(GeGraph(name))
        return self.subgraphs[-1]

    def lines(self, level, inferred, backwards):
        read = {other for node in self.nodes for other in node.inputs}
        awaited = {other for node in self.nodes for other in node.after}
        nodes = [node.lines(number, level, inferred, read, awaited) for number, node in enumerate(self.nodes)]
        nodes = nodes[::-1] if backwards else nodes
        for subgraph in self.subgraphs:
            graph = block("g", subgraph.lines(level, inferred, backwards))
            holder = block("attribute", ['name: "graph"', *graph, "type: GRAPH"])
            nodes.append([f"name: {quoted(subgraph.name)}", 'op_type: "subgraph"', *holder])
        return [*(line for node in nodes for line in block("node", node)), f"name: {quoted(self.name)}"]

    def write(self, folder, *, level=1, stage="Build", number=0, graph_id=1, backwards=False, time=None):
        """`backwards` lists the nodes in an order that is not topological, and `time` is that of the file."""
        graph = block("graph", self.lines(level, stage != "PreRunBegin", backwards))
        path = Path(folder, f"ge_onnx_{number:08d}_graph_{graph_id}_{stage}.pbtxt")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(["ir_version: 6", 'producer_name: "GE"', *graph, ""]))
        if time is not None:
            os.utime(path, (time, time))
        return str(path)


def graph_of(build, rank=0):
    graph = GeGraph()
    build(graph, rank)
    graph.add("NetOutput", after=graph.nodes[-1:], name="Node_Output")
    return graph


def rank_files(build, size=2, **options):
    """Write what `build(graph, rank)` makes for each rank, and return the paths."""
    return [graph_of(build, rank).write(f"rank{rank}", **options) for rank in range(size)]


def device_tree(build, ranks_by_device, root="dumps", first_pid=900, **options):
    """Write the tree that DUMP_GRAPH_PATH leaves. The process ids fall as the devices rise."""
    for device, rank in ranks_by_device.items():
        graph_of(build, rank).write(f"{root}/pid_{first_pid - device}_deviceid_{device}", **options)
    return root


def rank_table(**ranks_by_device_by_server):
    servers = [
        {"server_id": name, "device": [{"device_id": str(device), "rank_id": str(own[device])} for device in own]}
        for name, own in ranks_by_device_by_server.items()
    ]
    table = {"version": "1.0", "status": "completed", "server_count": str(len(servers)), "server_list": servers}
    Path("table.json").write_text(json.dumps(table))
    return ["--rank-table", "table.json"]
