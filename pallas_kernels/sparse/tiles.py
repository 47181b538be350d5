"""Every tile size of the sparse kernels. A tile of keys, values or index keys is always one page of one head."""

import dataclasses

from pallas_kernels.common.tuning import tunable

# The rows of one wgmma.
BAND = 64
# The scoring kernel keeps each query's best blocks in registers.
MAX_TOP_BLOCKS = 32


@dataclasses.dataclass
class Tiles:
    # Index queries that meet a page of index keys together in a prefill. More of them mean fewer reads of that page.
    select_queries: int = tunable(128, among=(64, 128), timed_by="sparse select prefill")
    # The fewest pages worth a scoring block, which costs a list of candidates to write and to merge.
    select_prefill_pages: int = tunable(16, among=(4, 8, 16), timed_by="sparse select prefill")
    select_decode_pages: int = tunable(4, among=(2, 4, 8), timed_by="sparse select decode")
    # Pages in shared memory. Two prefill blocks share a multiprocessor, and a decode block has one to itself.
    select_prefill_stages: int = 2
    select_decode_stages: int = tunable(4, among=(3, 4, 6), timed_by="sparse select decode")
    # As many as one step of the merge can take. Memory sets the pace, so a few idle multiprocessors cost nothing.
    select_decode_blocks: int = 2 * BAND

    # Tokens whose partial results exist at once in a prefill. More of them share each page that is loaded.
    prefill_tokens: int = tunable(2048, among=(512, 1024, 2048), timed_by="sparse attention prefill")
    # The most visits that a prefill block owns.
    prefill_visits: int = tunable(128, among=(32, 64, 128), timed_by="sparse attention prefill")


TILES = Tiles()
