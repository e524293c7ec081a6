"""The thresholds of the CPU target. They change speed, never validity."""

KB, MB = 1 << 10, 1 << 20

# Threads. Work is counted in estimated cycles.
CYCLES_PER_THREAD = 8_000  # less than this does not pay for waking a thread
SHARED_ROW_CYCLES = 16_000  # a shorter row is not worth the barriers of sharing it
MANY_TASKS = 256  # this many keep any number of threads even, with no further splitting
BLOCK_ELEMENTS = 1024  # a task of a pointwise loop, at least
LARGEST_BLOCK_ELEMENTS = 16 * KB

# Unrolling a vector loop.
UNROLL_FACTOR = 4
UNROLLED_STEP_CYCLES = 8  # a costlier step hides the loop's own instructions
UNROLLED_ITERATIONS = 1 * MB  # elements of the whole nest, at least

# Reductions.
CHAIN_STEPS = 32  # additions into one accumulator before it joins the cascade; at most 32
LIGHT_STEP_CYCLES = 6  # a cheaper step needs four accumulators to hide its latency, not two
SHORT_STAGE = 16  # a column reduction up to this long keeps one vector of rows in registers
FEW_ROW_VECTORS = 64  # fewer may leave threads idle, unless they share each row
TILE_BYTES = 16 * KB  # the accumulators of a longer one
JAMMED_STEPS = 4  # rows that join those accumulators together...
JAMMED_STEP_CYCLES = 16  # ...if one costs no more than this
UNROLLED_STATEMENTS = 160  # the most that unrolling a short stage may produce
ROWS_PER_FLUSH = 64  # rows that a sum across rows adds in f32 before it moves on to f64
LOCAL_BYTES = 256 * KB  # a row's arrays between its stages
STACK_BYTES = 4 * KB  # all of a nest's arrays on the stack; the others are in scratch
ONLINE_SOFTMAX_ABOVE = 512 * KB  # elements; a shorter row is still in cache for its second pass

# A transposing tile, in elements: along the lanes, and across them.
TRANSPOSE_LENGTH = 256
TRANSPOSE_WIDTH = 128
LONGEST_SHORT_ROW = 32  # elements of a row that may be transposed into a lane

# Memory.
PREFETCH_ABOVE_BYTES = 512 * KB  # a smaller buffer is likely to be in a core's own cache
PREFETCH_AHEAD_BYTES = 4 * KB  # the hardware stops at each page
PREFETCH_TILE_ROWS = 4  # how far ahead the plain accesses of a transposing tile are fetched
PREFETCH_GATHERED_ROWS = 2  # and rows that an index picks, such as embeddings
MOST_GATHERED_ROWS = 16  # if those are short
PREFETCH_ROW_BYTES = 512 * KB  # a row up to this long is fetched while the one before is computed
NONTEMPORAL_ABOVE_BYTES = 16 * MB  # a larger output gets non-temporal stores
ODD_ROW_BYTES = 8 * KB  # so does a row this long that starts within a cache line
SMALLEST_POOLED_BYTES = 64 * KB
POOL_BYTES = 4096 * MB  # the most idle memory that the pool keeps...
POOL_SHARE_OF_MEMORY = 1 / 4  # ...and the most of the machine's, or of the container's
IDLE_MILLISECONDS = 10_000  # memory that has been unused for this long goes back to the system

MULTIPLICATIONS_PER_CYCLE = 16  # in a matmul

# Building.
KERNELS_PER_BUILD = 8
MOST_NESTS = 64
MOST_BUFFERS = 256
