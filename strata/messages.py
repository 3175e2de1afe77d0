"""What the scheduler and the runner say to each other. Plain data: neither side imports the other.

On the socket between the two processes, a message is its length followed by MessagePack.
"""

import re
import struct
from enum import IntEnum

from msgspec import Struct, msgpack

MAX_TOP_LOGPROBS = 20
MAX_DRAFTS = 7
DEFAULT_SLOTS = 8
BAN = -1e6  # This bias bans a token. It is finite, so that one is left where a grammar allows only banned ones.
MAX_MATCH = 8  # Prompt lookup takes any longer match as this many tokens long.
CHUNK_PADDING_ROWS = 64  # A chunk of a layerwise prefill needs buffers for up to so many rows more than it has.
# The name of a file in the cache on disk.
STORED_NAME = re.compile(r"[0-9a-f]{32}(\.page|-(?P<position>[1-9][0-9]{0,9})\.state)")
HEADER = struct.Struct("<I")  # It holds the length of the message that follows.


def frame(message: Struct) -> bytes:
    """Return the bytes that carry a message over the socket."""
    body = msgpack.encode(message)
    return HEADER.pack(len(body)) + body


class RopeOptions(Struct, frozen=True, repr_omit_defaults=True):
    """The flags that change a model's RoPE. None leaves a setting as the model's file has it."""

    scaling: str | None = None  # It may be "none", "linear" or "yarn".
    factor: float | None = None  # The context is stretched so many times.
    base: float | None = None
    original_context: int | None = None
    ext_factor: float | None = None
    attn_factor: float | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None


class StageOptions(Struct, frozen=True, repr_omit_defaults=True):
    """What the flags say of one stage of a layer split."""

    device: str  # It is "cpu", or a card such as "cuda:1".
    vram: float | None = None  # In GiB.
    share: float | None = None  # Its share of the layers is in proportion to this. None leaves the cuts to the plan.


class RunnerOptions(Struct, frozen=True):
    """The flags that concern the runner. It is the server's first message."""

    model: str  # The path of a GGUF file.
    device: str = "auto"  # It may also be "cpu", "cuda" or "cuda:1".
    stages: tuple[StageOptions, ...] = ()  # A layer split has a runner process for each of these.
    stage: int = 0  # This runner's place among them.
    context: int | None = None  # The tokens in the KV pool. None picks a size that fits, and 0 is the trained size.
    min_context: int = 0  # A size that is picked has at least so many tokens.
    slots: int | None = None  # So many sequences run at once. None is DEFAULT_SLOTS, or fewer if VRAM is short.
    threads: int | None = None  # None is one for each physical core.
    cache_ram: int = 4096  # The MiB for checkpoints, and for pages evicted from a GPU.
    slot_save_path: str | None = None  # A folder for the cache on disk.
    cache_disk: int = 16384  # In MiB.
    vram: float | None = None  # The GiB for the whole process. None is what is free.
    vram_margins: tuple[int, ...] = ()  # Without `vram`, so many MiB stay free: on any card, or on each in turn.
    ram: float | None = None  # The GiB for the whole server. None is what the machine or container has free.
    mtp: int | None = None  # The draft tokens of each step. None chooses as it goes.
    draft_model: str | None = None  # The path of a GGUF file with the MTP block.
    lookup: bool = False  # Draft by prompt lookup alone, even with an MTP block.
    projector: str | None = None  # The path of a GGUF file with the image encoder.
    image_min_tokens: int | None = None  # This and the next bound an image's tokens. None is the projector's bound.
    image_max_tokens: int | None = None
    rope: RopeOptions = RopeOptions()
    kv_bits: int = 16  # Each cached key and value has 16 or 8.
    # With indexed attention, all KV lies in RAM and VRAM caches so many tokens of it. 0 is off, and None is the plan's.
    kv_resident: int | None = None
    plan_only: bool = False  # Stop after planning.
    expert_share: float | None = None  # This share of the experts gets expert slots. None is as many as fit.
    # The next three are measured at start if they are None.
    hybrid_rows: int | None = None
    pcie_frac: float | None = None
    prefetch: int | None = None
    layerwise_rows: int = 16384  # One upload of a layer's experts serves up to so many prompt tokens. 0 is off.
    deterministic: bool = False
    # Each of the next two is a path, "none", or None for the model's own profile.
    expert_profile: str | None = None
    expert_profile_save: str | None = None
    log_file: str | None = None  # The log is appended to this file too.

    @property
    def num_slots(self) -> int:
        return self.slots or DEFAULT_SLOTS


class FileSizes(Struct, frozen=True):
    """The bytes of the two kinds of file in the cache on disk."""

    page: int  # A file with a page.
    state: int  # A file with a page and a checkpoint.


class Disk(Struct, frozen=True):
    """The cache on disk, as the runner found it. Sizes are in bytes."""

    folder: str
    identity: str  # This names the runner's own files. It is a hash of all that decides their content but the tokens.
    limit: int
    readable: dict[str, FileSizes]  # That identity, and those of the same model under other draft flags.
    files: list[tuple[str, int]] = []  # The names and sizes of any model's files, least recently used first.


class StageInfo(Struct, frozen=True):
    """One stage of a layer split, once it is loaded."""

    device: str
    num_layers: int
    vram_bytes: int


class Layerwise(Struct, frozen=True):
    """What a runner offers of layerwise prefill, in which many chunks go through each layer before the next."""

    max_rows: int = 0
    num_segments: int = 0  # A prefill takes so many Steps, each with at most one layer of experts.
    # The expert slots lend the buffers. Each entry is a number of rows, padding included, and the highest page limit
    # beside which those fit. Without entries, prompts run in ordinary steps alone.
    room: list[tuple[int, int]] = []


class Ready(Struct, frozen=True, tag=True):
    """The runner has loaded the model. This is what it set aside, for the scheduler to hand out."""

    device: str
    vocab: int
    trained_context: int
    context: int  # The most tokens that one sequence can hold, prompt and reply together.
    slots: int  # The number of sequence slots.
    page_tokens: int
    pages: int  # The most that the KV pool can have.
    max_rows: int  # The most rows of one Step.
    recurrent: bool = False  # The model has per-sequence state, so a prefix is usable only at a checkpoint.
    checkpoints: int = 0
    # If this is not None, the pool starts with so many pages, and any more are borrowed from the expert slots.
    base_pages: int | None = None
    host_pages: int = 0  # These are in RAM, for pages evicted from the device.
    min_chunk_rows: int = 32  # A smaller prefill chunk would take about as long.
    prompts_alone: bool = False  # A prompt shares no step, so that its rounding does not depend on other requests.
    max_drafts: int = 0  # The most draft tokens in a verify span.
    always_draft: bool = False  # Draft that many, whether it pays or not.
    max_decode_rows: int = 0  # The most rows of all decoding sequences in one Step, drafts included.
    mtp: bool = False  # An MTP block makes drafts on demand, in place of those that are looked up after every step.
    vram_bytes: int = 0  # The plan gives the whole process this much.
    images: bool = False  # An image encoder is loaded.
    image_tokens: int = 0  # The runner can hold so many tokens of encoded images.
    image_stages: int = 0  # The work on an image has so many equal parts.
    disk: Disk | None = None
    launch_seconds: float = 0.0  # The host needs this long for a step that is not a graph, however few its rows.
    layerwise: Layerwise = Layerwise()
    stages: list[StageInfo] = []  # It is empty without a layer split. A stage's own message lists only that stage.


class LoadProgress(Struct, frozen=True, tag=True):
    """How far the model is from being ready. The runner sends one at each change, before it sends Ready."""

    activity: str  # /slots and the log show it, as in "loading experts".
    share: float | None = None  # So much of it is done, from 0 to 1, if that is known.


class Failed(Struct, frozen=True, tag=True):
    """The runner's last message."""

    reason: str


class Sampling(Struct, frozen=True):
    """The settings apply in this order: bias, penalties, temperature, top-k, top-p, min-p."""

    temperature: float = 1.0  # 0 is greedy.
    top_k: int = 0  # 0 is off.
    top_p: float = 1.0
    min_p: float = 0.0
    repeat_penalty: float = 1.0  # This applies to the last `repeat_last_n` tokens, of the prompt or of the reply.
    repeat_last_n: int = 64  # 0 is off, and -1 is all tokens.
    presence_penalty: float = 0.0  # This and the next apply to the tokens of the reply.
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}  # A bias of -inf bans a token.
    seed: int = 0  # 0 <= seed < 2**32
    logprobs: int | None = None  # So many alternatives are reported. None reports nothing.

    @property
    def penalised(self) -> bool:
        return (self.repeat_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)


class ImageInput(Struct, frozen=True):
    """An image that is decoded, and of the size that the encoder takes."""

    key: int  # A 62-bit hash of the content and the size.
    width: int
    height: int
    pixels: bytes
    rows: int  # This and the next are the size of its grid of tokens.
    columns: int

    @property
    def tokens(self) -> int:
        return self.rows * self.columns


class ImagePlacement(Struct, array_like=True):
    """An image's place in a prompt."""

    start: int
    key: int
    rows: int
    columns: int

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns


class ImageEncoding(Struct, array_like=True):
    """Some stages of the work on an image of so many tokens."""

    tokens: int
    stages: int = 0
    image: ImageInput | None = None  # This begins, and any unfinished one is given up. None goes on with the last.
    forget: list[int] = []  # The keys of the encoded images that make room for it.


class Admission(Struct, array_like=True):
    """A sequence takes a sequence slot."""

    seq_slot: int
    sampling: Sampling
    stop_tokens: list[int]
    prompt: list[int]
    reply: list[int]  # What it has generated so far, if it was preempted.
    masked: bool = False  # Its spans will bring grammar masks.
    images: list[ImagePlacement] = []


class Move(IntEnum):
    """The kinds of Copy. Each comment names the source and the target."""

    COPY_PAGE = 0  # Page to page.
    SPILL_PAGE = 1  # Page to host page.
    FETCH_PAGE = 2  # Host page to page.
    SAVE_STATE = 3  # Sequence slot to checkpoint.
    RESTORE_STATE = 4  # Checkpoint to sequence slot.
    CLEAR_STATE = 5  # Zeros to sequence slot.
    CLEAR_PAGE = 6  # Zeros to page.


class Copy(Struct, array_like=True):
    move: Move
    source: int
    target: int


class Place(IntEnum):
    """The pools that hold the parts of a file."""

    PAGE = 0
    HOST_PAGE = 1
    SLOT = 2
    CHECKPOINT = 3


class File(Struct, array_like=True):
    name: str
    parts: list[tuple[Place, int]]


class Transfer(Struct, array_like=True):
    """Disk work that runs beside the steps, from its Step's copies until it is answered.

    No step may write its parts meanwhile.
    """

    number: int
    load: bool  # Otherwise the files are saved.
    files: list[File]
    deleted: list[str] = []  # These are deleted first.
    used: list[str] = []  # These are marked as the most recently used, in this order.
    identity: str = ""  # The files to load have this one, unless it is the runner's own.


class Transferred(Struct, tag=True):
    number: int
    failed: list[str]  # A load may have left anything in the parts of these files.
    missing: list[str] = []  # Someone has deleted these of the used files.
    stalled: bool = False  # It failed because the disk does not answer, so its files may well be sound.


class Span(Struct, array_like=True):
    """Consecutive tokens of one sequence. In a verify span, the rows after the first are draft tokens."""

    seq_slot: int
    start: int  # Without `tokens`, it is only an upper bound: the device knows how many drafts were accepted.
    count: int
    tokens: list[int]  # If empty, the device feeds the token that it sampled last, which may not have arrived yet.
    sample: bool  # Sample the token that follows.
    new_pages: list[int]  # These are added to the sequence's page table.
    num_drafts: int = 0  # So many of the drafts that the device holds are verified.
    num_lookahead: int = 0  # The MTP block makes so many drafts afterwards.
    masks: list[bytes] = []  # Each row that samples has a bit for each token that it may choose.
    targets: list[int] = []  # The prompt token that follows each row, if its log-probability is wanted.
    alternatives: int = 0  # So many of the likeliest tokens are reported beside each target.


class Chunk(Struct, array_like=True):
    """One step's worth of a layerwise prefill. None of its spans samples."""

    spans: list[Span]
    saves: list[Copy] = []  # These save recurrent states as they are after this chunk.


class Segment(Struct, array_like=True):
    """All chunks of the layerwise prefill go on as far as the next layer of experts, or else to the end."""

    chunks: list[Chunk] = []  # Only the first segment has them.
    seeds: bool = False  # Only the last may have this. Decoding follows, so the slots get the experts that it needs.


class Step(Struct, array_like=True):
    """Admissions come first, then the copies and encodings in order, then the spans or a segment, if any."""

    admissions: list[Admission]
    copies: list[Copy]
    spans: list[Span]
    encodings: list[ImageEncoding] = []
    transfers: list[Transfer] = []
    # If this is not None, only the pages below it exist from now on. New pages come before the copies, and are zeros.
    # Pages go after the copies, and no span or transfer may use them then. The runner waits for the device either way.
    page_limit: int | None = None
    segment: Segment | None = None
    abandons: bool = False  # The layerwise prefill is given up, before all else.


class Token(Struct, array_like=True, gc=False):
    """Log-probabilities are the model's own, before bias, penalties and temperature."""

    id: int
    logprob: float | None = None
    top: list[tuple[int, float]] = []


class Outcome(Struct, array_like=True):
    """What a span that samples has given."""

    tokens: list[Token]  # The accepted drafts and one more. There are none if the sequence had ended before.
    draft_tokens: list[int] = []  # The device now holds these.
    match_length: int = 0  # If they were looked up, they followed so many equal tokens.


class ExpertStats(Struct, array_like=True):
    """Totals since the start. A route is one row's choice of one expert, in a step that does not stream its experts."""

    vram_routes: int = 0  # So many routes found their expert in VRAM.
    ram_routes: int = 0  # These found it in RAM.
    file_routes: int = 0  # These had to wait for the model's file.
    bytes_uploaded: int = 0  # From RAM to VRAM.
    bytes_read: int = 0  # From the file to RAM.
    read_wait_seconds: float = 0.0  # Steps have waited so long for the file.
    # These three are not totals, but the bytes of experts that each tier has now. The file counts those in no other.
    vram_bytes: int = 0
    ram_bytes: int = 0
    file_bytes: int = 0


class Progress(Struct, tag=True):
    """The step in hand is slow, but is getting on. The runner may send this every few seconds."""


class StageResult(Struct, array_like=True):
    """One stage's part of a Result."""

    seconds: float  # They leave out its waits for other stages.
    experts: ExpertStats | None


class Result(Struct, tag=True):
    outcomes: list[Outcome]
    seconds: float
    experts: ExpertStats | None = None  # It is None if all experts are in one place.
    nan_slots: list[int] = []  # The spans of these sequence slots gave NaN logits.
    prompt_logprobs: dict[int, list[Token]] = {}  # The targets of each sequence slot's span, with log-probabilities.
    stages: list[StageResult] = []  # With a layer split, `seconds` and `experts` are the sums of these.
    idle_seconds: float = 0.0  # So long passed between the end of the step before and the start of this one.
