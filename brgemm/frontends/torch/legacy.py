"""Loads the offloaded models that earlier releases saved. brgemm/moved.py leads their pickles here.

Their modules had a subclass made at run time, which a pickle rebuilt by calling a function.
"""

from functools import partial
from typing import Any

from torch import nn

from brgemm.frontends.torch import attachment, records
from brgemm.frontends.torch.released import Released

# The first release's mixins are only named.
Offloaded = Chain = Intermediate = Residual = Mlp = GatedMlp = NoFastPath = EncoderLayer = None


class Settings:
    quantize: str | None
    target: str | None


def blank(kind: type[nn.Module]) -> nn.Module:
    module = object.__new__(kind)
    vars(module)["__setstate__"] = partial(_load, module)
    return module


def _blank(_: None, kind: type[nn.Module]) -> nn.Module:
    return blank(kind)


def _load(module: nn.Module, state: Any) -> None:
    del vars(module)["__setstate__"]
    module.__setstate__(state)  # type: ignore[no-untyped-call]
    vars(module).pop("_packed", None)
    if old := vars(module).pop("_settings", None):  # a layer of the first release
        site = records.Site("", records.Settings(old.target, old.quantize))
    else:  # one of its blocks has no site, and takes the target of its layers
        inner = filter(None, map(records.site_of, module.modules()))
        target = next((site.settings.target for site in inner), None)
        site = records.site_of(module) or records.Site("", records.Settings(target))
    site.holds_released = any(isinstance(x, Released) for x in module.parameters())
    attachment.attach(module, site, enter=True)
