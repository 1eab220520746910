"""Vision networks in plain PyTorch. Those that timm publishes have its names for their weights."""

import itertools

import torch
from torch import nn


class Named(nn.Sequential):
    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            self.add_module(name, part)


class Residual(Named):
    def forward(self, x):
        return super().forward(x) + x


def conv(ic, oc, kernel=1, stride=1, groups=1):
    return nn.Conv2d(ic, oc, kernel, stride, kernel // 2, groups=groups, bias=False)


def unit(ic, oc, kernel=1, stride=1, groups=1, activation=nn.SiLU):
    return nn.Sequential(conv(ic, oc, kernel, stride, groups), nn.BatchNorm2d(oc), activation())


class BasicBlock(nn.Module):
    def __init__(self, ic, oc):
        super().__init__()
        stride = oc // ic
        self.conv1, self.bn1 = conv(ic, oc, 3, stride), nn.BatchNorm2d(oc)
        self.conv2, self.bn2 = conv(oc, oc, 3), nn.BatchNorm2d(oc)
        self.downsample = unit(ic, oc, 1, stride, activation=nn.Identity) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def resnet18():
    widths = [(64, 64), (64, 128), (128, 256), (256, 512)]
    layers = [nn.Sequential(BasicBlock(ic, oc), BasicBlock(oc, oc)) for ic, oc in widths]
    return Named(
        conv1=conv(3, 64, 7, 2),
        bn1=nn.BatchNorm2d(64),
        relu=nn.ReLU(),
        maxpool=nn.MaxPool2d(3, 2, 1),
        **{f"layer{number}": layer for number, layer in enumerate(layers, 1)},
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        fc=nn.Linear(512, 1000),
    )


def mobilenetv2():
    def block(ic, oc, stride):
        inner = ic if oc == 16 else 6 * ic
        return (Residual if ic == oc else Named)(
            expand=unit(ic, inner, activation=nn.ReLU6) if inner > ic else nn.Identity(),
            depthwise=unit(inner, inner, 3, stride, inner, nn.ReLU6),
            project=unit(inner, oc, activation=nn.Identity),
        )

    widths = [32, 16, *[24] * 2, *[32] * 3, *[64] * 4, *[96] * 3, *[160] * 3, 320]
    halving = {(16, 24), (24, 32), (32, 64), (96, 160)}
    return nn.Sequential(
        unit(3, 32, 3, 2, activation=nn.ReLU6),
        *(block(*pair, stride=2 if pair in halving else 1) for pair in itertools.pairwise(widths)),
        unit(320, 1280, activation=nn.ReLU6),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(1280, 1000),
    )


class SqueezeExcite(nn.Module):
    def __init__(self, channels, squeezed):
        super().__init__()
        self.conv_reduce = nn.Conv2d(channels, squeezed, 1)
        self.conv_expand = nn.Conv2d(squeezed, channels, 1)

    def forward(self, x):
        squeezed = self.conv_reduce(x.mean((2, 3), keepdim=True)).relu()
        return x * nn.functional.hardsigmoid(self.conv_expand(squeezed))


def mobilenetv3():
    """The small one."""

    def normed(channels, activation=nn.Identity):
        """As one part, whose weights have the norm's names."""
        norm, function = nn.BatchNorm2d(channels), activation()
        norm.register_forward_hook(lambda _module, _inputs, y: function(y))
        return norm

    def block(ic, inner, squeezed, oc, kernel, stride=1, activation=nn.Hardswish):
        return (Residual if ic == oc else Named)(
            conv_pw=conv(ic, inner),
            bn1=normed(inner, activation),
            conv_dw=conv(inner, inner, kernel, stride, inner),
            bn2=normed(inner, activation),
            se=SqueezeExcite(inner, squeezed) if squeezed else nn.Identity(),
            conv_pwl=conv(inner, oc),
            bn3=normed(oc),
        )

    first = Named(
        conv_dw=conv(16, 16, 3, 2, 16),
        bn1=normed(16, nn.ReLU),
        se=SqueezeExcite(16, 8),
        conv_pw=conv(16, 16),
        bn2=normed(16),
    )
    stages = [
        [first],
        [block(16, 72, 0, 24, 3, 2, nn.ReLU), block(24, 88, 0, 24, 3, 1, nn.ReLU)],
        [block(24, 96, 24, 40, 5, 2), block(40, 240, 64, 40, 5), block(40, 240, 64, 40, 5)],
        [block(40, 120, 32, 48, 5), block(48, 144, 40, 48, 5)],
        [block(48, 288, 72, 96, 5, 2), block(96, 576, 144, 96, 5), block(96, 576, 144, 96, 5)],
        [Named(conv=conv(96, 576), bn1=normed(576, nn.Hardswish))],
    ]
    return Named(
        conv_stem=conv(3, 16, 3, 2),
        bn1=normed(16, nn.Hardswish),
        blocks=nn.Sequential(*(nn.Sequential(*stage) for stage in stages)),
        pool=nn.AdaptiveAvgPool2d(1),
        conv_head=nn.Conv2d(576, 1024, 1),
        hardswish=nn.Hardswish(),
        flatten=nn.Flatten(),
        classifier=nn.Linear(1024, 1000),
    )


class CrossStage(nn.Module):
    """YOLOv8's C2f: half of the channels go through a chain, all of whose results are concatenated."""

    def __init__(self, ic, oc, links=1, link=Named):
        super().__init__()
        self.half_width = half = oc // 2
        self.before = unit(ic, oc)
        self.chain = nn.ModuleList(link(a=unit(half, half, 3), b=unit(half, half, 3)) for _ in range(links))
        self.after = unit(oc + links * half, oc)

    def forward(self, x):
        parts = list(self.before(x).split(self.half_width, 1))
        for link in self.chain:
            parts.append(link(parts[-1]))
        return self.after(torch.cat(parts, 1))


class Head(nn.ModuleList):
    """The boxes' channels, and then the classes'."""

    def __init__(self, ic):
        super().__init__(nn.Sequential(unit(ic, n, 3), unit(n, n, 3), nn.Conv2d(n, n, 1)) for n in (64, 80))

    def forward(self, x):
        return torch.cat([branch(x) for branch in self], 1)


class YoloV8n(nn.Module):
    """Its results are the head's three maps, with no boxes decoded."""

    def __init__(self):
        super().__init__()

        def halving(oc, links):
            return nn.Sequential(unit(oc // 2, oc, 3, 2), CrossStage(oc, oc, links, Residual))

        self.to_8 = nn.Sequential(unit(3, 16, 3, 2), halving(32, 1), halving(64, 2))  # named by their strides
        self.to_16 = halving(128, 2)
        self.to_32 = nn.Sequential(halving(256, 1), unit(256, 128))
        self.pool = nn.MaxPool2d(5, 1, 2)
        self.after_pools = unit(512, 256)
        self.enlarge = nn.Upsample(scale_factor=2)
        self.up = nn.ModuleList([CrossStage(384, 128), CrossStage(192, 64)])
        self.halve = nn.ModuleList([unit(64, 64, 3, 2), unit(128, 128, 3, 2)])
        self.down = nn.ModuleList([CrossStage(192, 128), CrossStage(384, 256)])
        self.heads = nn.ModuleList(map(Head, (64, 128, 256)))

    def forward(self, image):
        at_8 = self.to_8(image)
        at_16 = self.to_16(at_8)
        pyramid = [self.to_32(at_16)]
        for _ in range(3):
            pyramid.append(self.pool(pyramid[-1]))
        at_32 = self.after_pools(torch.cat(pyramid, 1))
        at_16 = self.up[0](torch.cat([self.enlarge(at_32), at_16], 1))
        at_8 = self.up[1](torch.cat([self.enlarge(at_16), at_8], 1))
        at_16 = self.down[0](torch.cat([self.halve[0](at_8), at_16], 1))
        at_32 = self.down[1](torch.cat([self.halve[1](at_16), at_32], 1))
        return [head(x) for head, x in zip(self.heads, (at_8, at_16, at_32), strict=True)]


NETWORKS = {"resnet18": resnet18, "mobilenetv2": mobilenetv2, "mobilenetv3": mobilenetv3, "yolov8n": YoloV8n}


def seeded(name):
    """With random weights that keep the values near 1 from layer to layer."""
    torch.manual_seed(0)
    network = NETWORKS[name]()
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, a=0.5)
        elif isinstance(layer, nn.BatchNorm2d):
            nn.init.normal_(layer.bias, std=0.1)
    return network.eval()
