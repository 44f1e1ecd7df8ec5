"""The names and limits that writers and readers of graph files share. docs/file-format.md describes the format."""

import enum

# A graph is written in the lowest version that can hold it.
PLAIN_VERSION = 1
BLOCKS_VERSION = 2  # It adds block formats.
RECORDS_VERSION = 3  # It keeps a node's provenance and placement apart from its annotations, and adds missing weights.
NEWEST_VERSION = RECORDS_VERSION

DOMAIN = "ge"
OP_PREFIX = "ge:"
CONTROL_PORT = "-1"
BOOL_NOTE = "bool"  # the doc_string of an integer attribute that holds bools

# The keys in metadata_props: of the model,
VERSION_KEY = "graphsdk.format"
DETAIL_KEY = "graphsdk.detail"
# of a graph and its outputs,
GROUPS_KEY = "groups"
OUTPUT_NAME_KEY = "name"
# of a node,
SOURCE_KEY = "source"
ANNOTATIONS_KEY = "annotations"
PROVENANCE_KEY = "provenance"
PLACEMENT_KEY = "placement"
# and of a tensor.
CHECKSUM_KEY = "crc32"
BLOCKS_KEY = "blocks"

MAX_INLINE_BYTES = 4 << 10  # A weight of up to this size always stays in the text.
MAX_SINGLE_FILE_BYTES = 128 << 10  # So do the larger ones, if they take no more than this in all.
WEIGHT_ALIGNMENT = 64
MAX_TEXT_BYTES = 512 << 20
MAX_TEXT_DEPTH = 40


class Detail(enum.IntEnum):
    """How much a dump holds. These are the values of DUMP_GE_GRAPH."""

    FULL = 1
    NO_WEIGHTS = 2
    STRUCTURE = 3  # It has neither weights nor attributes.
