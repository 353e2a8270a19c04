"""The stated limits on input. `docs/reference/workloads.md` lists them."""

SCRIPT_BYTES = 256 * 1024
SCRIPT_DEPTH = 150
SCRIPT_NODES = 20_000
REQUEST_BYTES = 8 * 1024 * 1024
# Of the arrays that a caller gives with one job.
INPUT_BYTES = 64 * 1024**2
LOOKUP_SCRIPTS = 500
LOOKUP_REPLY_BYTES = 64 * 1024**2
TRACE_INSTRUCTIONS = 2000
TRACE_BYTES = 256 * 1024
# Of a line of MetaSchedule's database.
RECORD_BYTES = 8 * 1024**2
# How many ways of writing one workload are kept.
SPELLINGS = 16

# Canonical scripts index with int32.
BUFFER_ELEMENTS = 2**31 - 1
BUFFER_BYTES = 8 * 1024**3
ITERATIONS = 2**42

# A reference works in slices once the buffers that it writes take more. Their bounds triple that.
REFERENCE_BYTES = 1024**3

# Past either of these, the emulator runs a sample of the grid. It runs some 10^7 iterations a second.
EMULATED_ITERATIONS = 2**25
EMULATED_BYTES = 16 * 1024**2
# The same for a scatter, whose kernels can't be sampled: where they store depends on what they have sorted.
EMULATED_SCATTER_ITERATIONS = 2**26
EMULATED_SCATTER_BYTES = 512 * 1024**2

DEFAULT_TRIALS = 32
# Nothing is timed, so more trials only stand by in case the first ones fail or spill.
DEFAULT_EMULATED_TRIALS = 4
TRIALS = 4096
SHAPES = 256
# Of a model's record: its kernels times its shapes, and its texts.
MODEL_KERNELS = 20_000
NAME_CHARACTERS = 200
NOTE_CHARACTERS = 2000
# Of one token, or one request.
PROJECTS = 100
SECONDS = 7 * 24 * 3600
PAGE_SIZE = 1000
WAIT_SECONDS = 300

# A page ends early once it holds this much.
PAGE_BYTES = 8 * 1024**2
# Of request bodies, in one API process at once.
BODY_BYTES_AT_ONCE = 32 * 1024**2
# Of requests with inputs, likewise.
UPLOADS_AT_ONCE = 2
BODY_SECONDS = 60
# For one user and API process: how many requests may come at once, and how many each second after that.
READ_RATE = (20_000, 1000)
WRITE_RATE = (2000, 50)

# Kernels read up to this many bytes at once, and a misaligned read spoils the process's context.
DEVICE_ALIGNMENT = 16
