"""Loads the offloaded models that 0.1.0 saved. brgemm/moved.py leads their pickles here.

Each linear layer and each fused block had a mixin class, and a layer kept its `Settings`.
"""

from typing import Any

from torch import nn

from brgemm.frontends.torch import mixin, sites

# The mixins are only named. All of them come to the same thing now.
Offloaded = Chain = Intermediate = Residual = Mlp = GatedMlp = NoFastPath = EncoderLayer = None


class Settings:
    quantize: str | None
    target: str | None


class _Loading(nn.Module):
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = type(self).__bases__[1]
        old = state.pop("_settings", None)
        state.pop("_packed", None)
        self.__setstate__(state)
        if old:
            settings = sites.Settings(old.target, old.quantize)
        else:  # a block, whose layers are loaded already
            inner = filter(None, map(sites.site_of, self.modules()))
            settings = sites.Settings(next((site.settings.target for site in inner), None))
        mixin.install(self, sites.Site("", settings))


def _blank(_: None, stock: type[nn.Module]) -> nn.Module:
    return object.__new__(type(stock.__name__, (_Loading, stock), {}))
