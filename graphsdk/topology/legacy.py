"""Reading legacy rank tables, which have no version and list groups of instances. Every value is a string."""

import string
from collections.abc import Sequence

from graphsdk.topology.fields import Field, as_json
from graphsdk.topology.reader import Entry, Reader

_LAB_SERVER_SIZES = (1, 2, 4, 8, 16)


class _LegacyReader(Reader):
    """What the two legacy dialects share. The cards of all groups together form the world."""

    def __init__(self, root: Field, chips: Sequence[str]) -> None:
        super().__init__(root, chips)
        self._cards: list[Field] = []  # in the order of the file

    def read(self) -> None:
        groups = self.root["group_list"].objects("group")
        self.check_count(self.root["group_count"], len(groups), "groups")
        for group in groups:
            group.lenient()["group_name"].label(may_be_empty=True)
            instances = group["instance_list"].objects("instance")
            self.check_count(group["instance_count"], len(instances), "instances")
            start = len(self.entries)
            for instance in instances:
                self._read_instance(instance)
            self._check_group_counts(group, self.entries[start:])
        has_one_server = len(self.entries_by_server()) == 1
        for card in self._cards:
            self._check_address(card["device_ip"], has_one_server)

    def _read_instance(self, instance: Field) -> None:
        raise NotImplementedError

    def _check_group_counts(self, group: Field, entries: list[Entry]) -> None:
        raise NotImplementedError

    def _read_cards(self, instance: Field, cards: list[Field], *, rank: int | None, rank_field: Field) -> None:
        server = self.read_server_id(instance["server_id"])
        for card in cards:
            device = card["device_id"].number(quoted=True)
            self.check_device_is_new(card["device_id"], server, device)
            self.entries.append(Entry(rank, server, device, rank_field=rank_field, server_field=instance["server_id"]))
            self._cards.append(card)

    def _check_address(self, field: Field, has_one_server: bool) -> None:
        if field.value not in (None, ""):
            self.check_device_ip(field, field.set_to("") if has_one_server else None)
        elif not has_one_server:
            field.warn("with several servers HCCL needs it; give the card's address")
        elif not field:
            field.warn(f"HCCL needs the field; give the card's address, or {field.set_to('')}")


class CloudReader(_LegacyReader):
    """The dialect of cloud jobs. An instance is a pod with some cards of one server, and ranks are not given."""

    def __init__(self, root: Field, chips: Sequence[str]) -> None:
        super().__init__(root, chips)
        self._pod_names: list[str | None] = []  # one for each of `entries`

    def read(self) -> None:
        super().read()
        for card, entry in zip(self._cards, self.entries, strict=True):
            self.check_device_fits_910(card["device_id"], entry.device)

        # HCCL numbers the ranks by server_id, sorted as text, and then by device_id.
        in_file = self.entries
        sort_keys = [(entry.server or "", entry.device or 0) for entry in in_file]
        order = sorted(range(len(in_file)), key=sort_keys.__getitem__)
        self.entries = [in_file[index]._replace(rank=rank) for rank, index in enumerate(order)]
        self._pod_names = [self._pod_names[index] for index in order]

    def _read_instance(self, instance: Field) -> None:
        field = instance["pod_name"]
        if not field:
            field.warn("HCCL tells the processes apart by it; give each instance its own")
        name = field.label() if field else None
        if name:
            first = self.earlier_path(("pod_name", name), field)
            if first:
                field.warn(f"{first} has the same value; give each instance its own")
        cards = instance["devices"].objects("card")
        self._read_cards(instance, cards, rank=None, rank_field=instance)
        self._pod_names += [name] * len(cards)

    def _check_group_counts(self, group: Field, entries: list[Entry]) -> None:
        self.check_count(group["device_count"], len(entries), "cards")

    def check_layout(self) -> None:
        super().check_layout()
        self._compare_with_modelarts()

    def _compare_with_modelarts(self) -> None:
        """Add a note if ModelArts' converter to version 1.0 would number the ranks differently."""
        numbers = {name: _number_at_end(name or "") for name in set(self._pod_names)}
        if None in numbers.values():
            return
        theirs = sorted(self._pod_names, key=lambda name: numbers[name] or 0)
        for rank, (our_pod, their_pod) in enumerate(zip(self._pod_names, theirs, strict=True)):
            if our_pod != their_pod:
                self.root["group_list"].note(
                    f"rank {rank} is in pod {as_json(our_pod)}, since HCCL and graphsdk sort by server_id as text, "
                    f"then by device_id. ModelArts' converter sorts by the number that ends pod_name, and puts it in "
                    f"{as_json(their_pod)}; for that order, use the version 1.0 table that the converter writes"
                )
                return


def _number_at_end(name: str) -> int | None:
    digits = name[len(name.rstrip(string.digits)) :]
    return int(digits[-20:]) if digits else None


class LabReader(_LegacyReader):
    """The dialect with a deploy_mode. An instance is one rank with one card."""

    def read(self) -> None:
        top = self.root.lenient()
        top["deploy_mode"].label()
        top["para_plane_nic_location"].expect_one_of(["device"], "a table with deploy_mode uses the cards' own NICs")
        for key in ("board_id", "chip_info"):
            field = top.optional(key)
            if field:
                field.label(may_be_empty=True)
        self._check_nics(top.optional("para_plane_nic_num"), top.optional("para_plane_nic_name"))
        super().read()

    def _check_nics(self, count: Field, names: Field) -> None:
        if names and not isinstance(names.value, list):
            names.warn("give a list of the NICs' names, or leave the field out")
        for name in names.elements():
            name.label()
        if count and names.elements():
            self.check_count(count, len(names.value), "NICs")
        elif count:
            count.number(quoted=True)

    def _read_instance(self, instance: Field) -> None:
        cards = instance["devices"].objects("card")
        if len(cards) > 1:
            instance["devices"].error("with deploy_mode, an instance is one rank; give each card its own")
        rank_field = instance["rank_id"]
        self._read_cards(instance, cards[:1], rank=rank_field.number(quoted=True), rank_field=rank_field)

    def _check_group_counts(self, group: Field, entries: list[Entry]) -> None:
        self.check_count(group["device_num"], len(entries), "cards")
        self.check_count(group["server_num"], len({entry.server for entry in entries}), "servers")

    def check_layout(self) -> None:
        super().check_layout()
        servers = self.entries_by_server()
        for entries in servers.values():
            if len(entries) not in _LAB_SERVER_SIZES:
                entries[0].server_field.warn(f"this server has {len(entries)} cards; list 1, 2, 4, 8 or 16 for each")
        for card, entry in zip(self._cards, self.entries, strict=True):
            # A server of 16 cards is allowed, and cannot number them all below 8.
            if (entry.device or 0) >= len(servers[entry.server]):
                self.check_device_fits_910(card["device_id"], entry.device)
