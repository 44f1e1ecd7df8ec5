"""Reading rank tables of versions 1.0 and 1.2, which list servers and their cards. Every value is a string."""

from collections.abc import Sequence

from graphsdk.topology.fields import Field, as_json
from graphsdk.topology.reader import Entry, Reader

_LEAVE_OUT = "leave the field out"


class ServerListReader(Reader):
    """The reader of versions 1.0 and 1.2. Version 1.2 adds super pods, which are groups of linked servers."""

    def __init__(self, root: Field, chips: Sequence[str]) -> None:
        super().__init__(root, chips)
        self._is_version_1_2 = str(root["version"].value) == "1.2"
        self._cards: dict[str | None, list[Field]] = {}  # by server
        self._servers_of_pods: list[tuple[Field, list[str]]] = []  # each super_pod_id, with its servers

    def read(self) -> None:
        servers = self.root["server_list"].objects("server")
        if not self._is_version_1_2 or self.root.optional("server_count"):  # Only the manual of 1.0 demands it.
            self.check_count(self.root["server_count"], len(servers), "servers")

        pod_list = self.root.optional("super_pod_list")
        pods = pod_list.objects("super pod") if pod_list.value else []
        is_empty_but_no_list = pod_list and not pod_list.value and pod_list.value != []
        if is_empty_but_no_list:
            pod_list.warn(f"give a list of super pods, or {_LEAVE_OUT}")
        # The cards of one server, or of one super pod, reach each other without a network.
        needs_addresses = len(servers) > 1 and len(pods) != 1

        for server in servers:
            self._read_server(server, needs_addresses)
        for pod in pods:
            self._read_super_pod(pod)
        self._check_cards_outside_pods(pod_list)

    def _read_server(self, server: Field, needs_addresses: bool) -> None:
        id_field = server["server_id"]
        name = self.read_server_id(id_field)
        first = self.earlier_path(("server_id", name), id_field) if name else None
        if first:
            id_field.error(f"{first} has the same value; give each server its own")
        cards = self._cards[name] = server["device"].objects("card")

        host_ip = server.optional("host_ip")
        has_host_ip = False
        if host_ip:
            is_needed = needs_addresses and not all(card["device_ip"].value for card in cards)
            addresses = host_ip.addresses(None if is_needed else _LEAVE_OUT)
            self.check_ip_version("host_ip", host_ip, addresses)
            has_host_ip = bool(addresses)
            if addresses and name:
                self.host_ips[name] = str(addresses[0])

        for card in cards:
            rank = card["rank_id"].number(quoted=True)
            device = card["device_id"].number(quoted=True)
            self.entries.append(Entry(rank, name, device, rank_field=card["rank_id"], server_field=id_field))
            self.check_device_is_new(card["device_id"], name, device)
            self.check_device_fits_910(card["device_id"], device)
            self._check_addresses(card, needs_addresses, has_host_ip)
            self._check_ports(card, name)

    def _check_addresses(self, card: Field, needs_addresses: bool, has_host_ip: bool) -> None:
        # On every chip but A2, the server's host_ip can stand in for a card's device_ip.
        can_use_host_ip = has_host_ip and self.chips != ["A2"]
        may_be_absent = not needs_addresses or can_use_host_ip
        device_ip = card.optional("device_ip") if may_be_absent else card["device_ip"]
        addresses = []
        if device_ip.value not in (None, ""):
            addresses = self.check_device_ip(device_ip, _LEAVE_OUT if may_be_absent else None)
        elif needs_addresses and (has_host_ip or self.chips == ["A2"]):
            self.rule_out(["A2"], device_ip, "a table of several servers needs it", "give the card's address")
        elif needs_addresses:
            device_ip.warn("with several servers HCCL needs it; give the card's address, or the server's host_ip")

        backup_ip = card.optional("backup_device_ip")
        if backup_ip.value not in (None, ""):
            backups = backup_ip.addresses(_LEAVE_OUT, may_be_several=True)
            if not set(addresses).isdisjoint(backups):
                backup_ip.warn(f"that is the card's own address; give that of the sibling die, or {_LEAVE_OUT}")

    def _check_ports(self, card: Field, server: str | None) -> None:
        for key in ("device_port", "backup_device_port"):
            self.read_port(card, key, quoted=True)
        port = self.read_port(card, "host_port", quoted=True)
        if port is None:
            return
        first = self.earlier_path(("host_port", server, port), card["host_port"])
        if first:
            card["host_port"].warn(f"{first} has the same value; give each card of a server its own, or {_LEAVE_OUT}")

    def _read_super_pod(self, pod: Field) -> None:
        id_field = pod["super_pod_id"]
        pod_id = id_field.label()
        first = self.earlier_path(("super_pod_id", pod_id), id_field) if pod_id else None
        if first:
            id_field.warn(f"{first} has the same value; give each super pod its own")
        names = []
        for member in pod["server_list"].objects("server"):
            field = member["server_id"]
            name = field.label()
            if name is None:
                continue
            if name not in self._cards:
                field.error("server_list has no such server; add it there, or remove it here")
            elif first := self.earlier_path(("member of a pod", name), field):
                field.error(f"{first} has the same value; a server is in only one super pod, so remove one of them")
            else:
                names.append(name)
                for card in self._cards[name]:
                    self._check_super_device_id(card["super_device_id"], pod)
        self._servers_of_pods.append((id_field, names))

    def _check_super_device_id(self, field: Field, pod: Field) -> None:
        if not field:
            field.warn("HCCL needs it on each card of a super pod; give the card's number in its super pod")
            return
        number = field.number(quoted=True)
        if number is None:
            return
        first = self.earlier_path(("super_device_id", pod.path, number), field)
        if first:
            field.warn(f"{first} has the same value; give each card of a super pod its own")

    def _check_cards_outside_pods(self, pod_list: Field) -> None:
        members = {name for _, names in self._servers_of_pods for name in names}
        for name, cards in self._cards.items():
            if name is None or name in members:
                continue
            if self._servers_of_pods:
                pod_list.warn(f"no super pod lists the server {as_json(name)}; add it to one")
            if not self._is_version_1_2:
                continue
            for card in cards:
                field = card.lenient().optional("super_device_id")
                if field:
                    field.number(quoted=True)

    def check_layout(self) -> None:
        super().check_layout()
        servers = self.entries_by_server()
        for id_field, names in self._servers_of_pods:
            self.check_consecutive(id_field, [entry for name in names for entry in servers[name]], "super pod")
