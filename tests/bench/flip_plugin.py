"""A plugin whose only flag is off pending evidence."""

from arc.plugins import hookimpl
from flags import Flag
from flags.flip import Flip

SHORTCUT = Flag(
    name="ARC_SHORTCUT",
    default=False,
    help="Take a shortcut.",
    counter="per_seq_steps",
    flip=Flip(cell="spread B=4 new=12", both_arms="ARC_OVERLAP=0"),
)


@hookimpl
def arc_register_flags(register):
    register(SHORTCUT)
