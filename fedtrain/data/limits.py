"""How much fedtrain reads before it refuses. The limits stop a mistake from filling the memory."""

MAX_COLUMNS = 20_000
MAX_CATEGORIES = 10_000  # In one column.
MAX_CLASSES = 100_000
MAX_CELL_CHARACTERS = 10_000_000
MAX_IMAGE_PIXELS = 150_000_000  # In one file.
MAX_INPUT_SIDE = 2_048  # Of an image as the model gets it.
MAX_TEXT_BYTES = 2 << 30  # Of one CSV, JSON or text file, uncompressed.
MAX_MEMORY_BYTES = 32 << 30  # Of arrays that are held whole.
MAX_ONE_HOT_BYTES = 512 << 20  # Of one training client's rows, if they are nearly all zeros.
MAX_UNPACKED_BYTES = 256 << 30
MAX_ARCHIVE_MEMBERS = 5_000_000
# Real data compresses by up to about 30 to 1, so a far higher ratio means trouble. Any file may
# expand to the allowance, since so little does no harm.
MAX_EXPANSION = 500
EXPANSION_ALLOWANCE_BYTES = 256 << 20


def expansion_limit(packed_bytes: int, ceiling: int) -> int:
    """Returns the most bytes that a compressed file of this size may unpack to."""
    return min(ceiling, max(EXPANSION_ALLOWANCE_BYTES, MAX_EXPANSION * packed_bytes))


def in_units(num_bytes: float) -> str:
    """Returns a size for a message, such as `1.5 GiB`."""
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if num_bytes >= size:
            return f"{round(num_bytes / size, 1):,g} {unit}"
    return f"{num_bytes:.0f} bytes"
