"""Speculative decoding: one module for each drafter, and the verification of their drafts."""

from arc.speculative.block import BlockDrafter
from arc.speculative.draft_model import DraftModel
from arc.speculative.drafter import Drafter
from arc.speculative.lookup import PromptLookup
from arc.speculative.mtp import MtpDrafter

# They are asked in this order, after any that plugins register. The last takes any checkpoint.
DRAFTERS: tuple[type[Drafter], ...] = (PromptLookup, MtpDrafter, BlockDrafter, DraftModel)
