"""The names and limits that writers and readers of graph files share. See docs/file-format.md."""

import enum

# A graph is written in the lowest version that can hold it.
PLAIN_VERSION = 1
BLOCKS_VERSION = 2  # It adds block formats.
RECORDS_VERSION = 3  # It keeps a node's provenance and placement apart from its annotations.
VERSION = RECORDS_VERSION
DOMAIN = "ge"
OP_PREFIX = "ge:"
CONTROL_PORT = "-1"

VERSION_KEY = "graphsdk.format"
DETAIL_KEY = "graphsdk.detail"
GROUPS_KEY = "groups"
SOURCE_KEY = "source"
ANNOTATIONS_KEY = "annotations"
PROVENANCE_KEY = "provenance"
PLACEMENT_KEY = "placement"
OUTPUT_NAME_KEY = "name"
CHECKSUM_KEY = "crc32"
BLOCKS_KEY = "blocks"
BOOL_MARK = "bool"

MAX_INLINE_BYTES = 4 << 10
MAX_SINGLE_FILE_BYTES = 128 << 10  # With no more weights than this in all, a graph is one file.
WEIGHT_ALIGNMENT = 64
MAX_TEXT_BYTES = 512 << 20
MAX_TEXT_DEPTH = 40


class Detail(enum.IntEnum):
    """The values of DUMP_GE_GRAPH."""

    FULL = 1
    NO_WEIGHTS = 2
    STRUCTURE = 3
