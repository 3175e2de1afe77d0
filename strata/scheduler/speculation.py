"""Follows how well each source of drafts does for one sequence, and chooses between them.

Prompt lookup runs after every step. The MTP block runs when a span asks for it, and overwrites lookup's drafts.
"""

from dataclasses import dataclass, field

from strata.messages import MAX_MATCH, Outcome, Span
from strata.scheduler.depth import AcceptanceRate, DepthPolicy

INHERITED_TRIALS = 8  # A new sequence starts from the MTP rate of the others, weighted as this many trials.
NO_DRAFT = -1  # This equals no token, so a prompt lookup that found nothing counts as a miss.


@dataclass(slots=True)
class SpeculationState:
    """What decides how many draft tokens a sequence verifies, and where they come from."""

    max_drafts: int = 0  # The device has at most this many drafts once the spans in flight have run.
    depth: int = 0  # The policy last chose to verify this many.
    mtp_rate: AcceptanceRate | None = None  # It is None without an MTP block.
    lookup_rate: AcceptanceRate = field(default_factory=AcceptanceRate)  # This is the rate for `match_length`.
    rate: AcceptanceRate = field(default_factory=AcceptanceRate)  # Of those two, this one's source promises more.
    # These describe what the device held after the last span that came back.
    drafts: list[int] = field(default_factory=list)
    from_mtp: bool = False
    match_length: int = 0

    def begin(self, policy: DepthPolicy, has_mtp: bool) -> None:
        """Start from what the policy has learnt of other sequences."""
        self.mtp_rate = AcceptanceRate(policy.overall.value, INHERITED_TRIALS, mtp=True) if has_mtp else None
        self.lookup_rate = policy.by_match[0]
        self.rate = self.mtp_rate or self.lookup_rate

    def forget_drafts(self) -> None:
        self.drafts = []
        self.from_mtp = False
        self.match_length = 0

    def observe(self, outcome: Outcome, lookup_rate: AcceptanceRate, policy: DepthPolicy) -> None:
        """Update the rates by a decode span, which was scheduled when `lookup_rate` applied.

        The last sampled token shows whether one more draft was right than the span verified.
        """
        hits = [draft == token.id for draft, token in zip(self.drafts or [NO_DRAFT], outcome.tokens, strict=False)]
        if self.from_mtp:
            assert self.mtp_rate
            for hit in hits:
                self.mtp_rate.observe(hit)
                policy.overall.observe(hit)
            # Lookup's drafts were overwritten. They were right if its match has grown by all the new tokens.
            grown_length = min(MAX_MATCH, self.match_length + len(outcome.tokens))
            still_matches = self.match_length > 0 and outcome.match_length >= grown_length
            hits = [True] * len(outcome.tokens) if still_matches else [False]
        for hit in hits:
            lookup_rate.observe(hit)

    def keep_drafts(self, span: Span, outcome: Outcome, policy: DepthPolicy) -> None:
        """Note what the device holds after a span."""
        self.drafts = outcome.draft_tokens
        self.from_mtp = span.num_lookahead > 0
        self.match_length = outcome.match_length
        self.lookup_rate = policy.by_match[outcome.match_length]
        self.rate = policy.better(self.mtp_rate, self.lookup_rate) if self.mtp_rate else self.lookup_rate
