"""Reading rank tables of version 2.0, which list ranks and their network levels. Numbers are JSON integers."""

import re

from graphsdk.topology.fields import Field
from graphsdk.topology.reader import Entry, Reader
from graphsdk.topology.table import MAX_RANKS

_CARD_NUMBERS = range(65)
_LAYERS = range(8)
_MAX_ADDRESSES = 24
_DIE_AND_PORT = re.compile(r"[0-9]+/[0-9]+")


class RankListReader(Reader):
    """The reader of version 2.0."""

    def read(self) -> None:
        ranks = self.root["rank_list"].objects("rank", at_most=MAX_RANKS)
        self.check_count(self.root["rank_count"], len(ranks), "ranks", quoted=False)
        for rank in ranks:
            self._read_rank(rank)

    def _read_rank(self, rank: Field) -> None:
        rank_id = rank["rank_id"].number(quoted=False)
        device = rank["device_id"].number(quoted=False, within=_CARD_NUMBERS)
        if rank["local_id"]:
            rank["local_id"].number(quoted=False, within=_CARD_NUMBERS)
        else:
            rank["local_id"].warn("HCCL needs it; give the card's number in its server")
        for key in ("device_port", "host_port"):
            self.read_port(rank, key, quoted=False)

        # There is no server_id. The ranks of one server share the network of layer 0.
        server_field = self._read_levels(rank["level_list"])
        server = None if server_field is None else server_field.label()
        self.check_device_is_new(rank["device_id"], server, device)
        entry = Entry(rank_id, server, device, rank_field=rank["rank_id"], server_field=server_field or rank)
        self.entries.append(entry)

    def _read_levels(self, level_list: Field) -> Field | None:
        """Check a rank's network levels, and return the net_instance_id of layer 0 if there is such a layer."""
        levels = level_list.objects("level", at_most=len(_LAYERS))
        layers = [level["net_layer"].number(quoted=False, within=_LAYERS) for level in levels]
        lowest = levels[layers.index(0)] if 0 in layers else None
        known = [layer for layer in layers if layer is not None]
        if levels and lowest is None:
            level_list.error("give it a level with net_layer 0, which tells the rank's server")
        elif known != sorted(set(known)):
            level_list.warn("net_layer must rise from 0; list each layer once, in rising order")

        for level, layer in zip(levels, layers, strict=True):
            if level is not lowest:
                level.lenient()["net_instance_id"].label()
            net_type = level.lenient()["net_type"]
            if layer == 0:
                net_type.expect_one_of(["TOPO_FILE_DESC"], "layer 0 has one type of network")
            else:
                net_type.expect_one_of(["TOPO_FILE_DESC", "CLOS"], "HCCL knows two types of network")
            self._check_addresses(level["rank_addr_list"], layer)
        return None if lowest is None else lowest["net_instance_id"]

    def _check_addresses(self, address_list: Field, layer: int | None) -> None:
        if not address_list.value:
            if address_list.value != []:
                address_list.warn(f"HCCL needs the list; give the rank's addresses, or {address_list.set_to([])}")
            return
        for address in address_list.objects("address", at_most=_MAX_ADDRESSES):
            self._check_address(address.lenient(), layer)
            self._check_ports(address.lenient()["ports"])

    def _check_address(self, address: Field, layer: int | None) -> None:
        kind = address["addr_type"]
        field = address["addr"]
        if kind.value not in ("EID", "IPV4", "IPV6"):
            kind.warn('give the type of addr: "EID", "IPV4" or "IPV6"')
        if not field:
            field.warn("HCCL needs it; give the address")
        elif kind.value not in ("IPV4", "IPV6"):
            field.label()
        elif addresses := field.addresses():
            self.check_ip_version(("addr", layer), field, addresses)
            actual = f"IPV{addresses[0].version}"
            if kind.value != actual:
                kind.warn(f"addr is of another type; {kind.set_to(actual)}")

    def _check_ports(self, ports: Field) -> None:
        if not isinstance(ports.value, list):
            ports.warn('give a list of the ports, each as "die/port", such as ["0/4"]')
        for port in ports.elements():
            if not isinstance(port.value, str) or not _DIE_AND_PORT.fullmatch(port.value):
                port.warn('give the port as "die/port", such as "0/4"')
