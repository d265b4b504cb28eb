"""Qwen3's mixture of experts under other tensor names, written against the released plugin interface."""

from arc.chat.format import ChatFormat
from arc.plugins import hookimpl
from arc.plugins.family import Family
from arc.types.decoder import DecoderConfig, Mlp
from flags import Flag


class Config(DecoderConfig, frozen=True, kw_only=True):
    experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int
    sliding_window: int

    def window(self, layer):
        return self.sliding_window

    def mlp(self, layer):
        if layer == 0:
            return Mlp(self.intermediate_size)
        return Mlp(self.moe_intermediate_size, self.experts, self.num_experts_per_tok)


def build(config):
    from released_moe.model import Model

    return Model(Config.read(config))


def shouting(template):
    return ChatFormat(summary="in capitals", render=lambda chat: chat.messages[-1]["content"].upper())


@hookimpl
def arc_register_families(register):
    register(
        Family(
            name="released_moe",
            model_types=("released_moe",),
            quantisations=("fp8",),
            describe=lambda config: Config.read(config).spec(),
            build=build,
            parallel=True,
            chat=shouting,
        )
    )


@hookimpl
def arc_register_flags(register):
    register(Flag(name="ARC_RELEASED_MOE", default=False, help="Only declared.", counter="decode_steps"))
