"""The named architectures: the baselines of the ESRN paper's Table 1, and the upscalers of the MuxOut paper."""

UPSCALER_NAMES = {"SRES": "SRes", "HRES": "HRes"}
# O is a C block without recursion.
_TABLE1_BLOCKS = {"R": "R_6_32_32", "S": "S_6_32_32", "G": "G_6_32_32", "O": "C_6_32_32_1", "C": "C_6_32_32_3"}


def _format_table1_architecture(block_letters: str) -> str:
    """Return the text of an architecture with the blocks `block_letters` and the options of Table 1's RDN."""
    block_names = [_TABLE1_BLOCKS[letter] for letter in block_letters]
    return " ".join([*block_names, "width=64 entry=32 tail=wide skip=none"])


# The paper's text specifies four pooled blocks, but the costs in its table match five.
NAMED_ARCHITECTURES = {
    "RDN": _format_table1_architecture("RRRR"),
    "GRDN": _format_table1_architecture("G" * 11),
    "SRDN": _format_table1_architecture("S" * 10),
    "CRDN-O-L": _format_table1_architecture("SSSSSOOOOO"),
    "CRDN-O-C": _format_table1_architecture("SO" * 5),
    "CRDN-O-F": _format_table1_architecture("OOOOOSSSSS"),
    "CRDN": _format_table1_architecture("SC" * 5),
}
