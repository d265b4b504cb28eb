"""The experiment that a flag waits for before its default turns on."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Flip:
    """An experiment of the flag off against the flag on, in one isolated cell: `arc bench --flip NAME`.

    It passes if the flag is faster over the whole of the measured interval, with identical tokens.
    A tie is a valid result, and leaves the default off.
    """

    cell: str  # as `arc bench --cell` takes it, such as "uniform B=32"
    both_arms: str = ""  # flags and options that the two arms share, such as "ARC_CUDA_GRAPHS=0"

    def arms(self, flag_name: str) -> tuple[str, str]:
        """The control and the treatment, as `arc bench --arm` takes them."""
        return f"off: {flag_name}=0 {self.both_arms}".strip(), f"on: {flag_name}=1 {self.both_arms}".strip()

    def describe(self, flag_name: str, default: bool) -> str:
        control, treatment = self.arms(flag_name)
        rule = "is on because" if default else "turns on once"
        return (
            f"The default {rule} '{treatment}' is faster than '{control}' at {self.cell}, "
            f"with identical tokens. Run: arc bench --flip {flag_name}"
        )
