"""Three published x2 networks, in their inference-time form, with random weights. Each takes only luma."""

from torch import nn
from torch.nn import functional


def build_conv_prelu(in_channels, out_channels, kernel_size):
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2), nn.PReLU(out_channels)
    )


class FSRCNN(nn.Sequential):
    """Dong et al. (2016), with d=56, s=12 and m=4."""

    set5 = 37.00

    def __init__(self):
        mapping = [build_conv_prelu(12, 12, 3) for _ in range(4)]
        deconvolution = nn.ConvTranspose2d(56, 1, 9, stride=2, padding=4, output_padding=1)
        super().__init__(
            build_conv_prelu(1, 56, 5),
            build_conv_prelu(56, 12, 1),
            *mapping,
            build_conv_prelu(12, 56, 1),
            deconvolution,
        )


class SESR(nn.Module):
    """Bhardwaj et al. (2022), collapsed, with its two long residual connections."""

    set5 = 37.39

    def __init__(self):
        super().__init__()
        self.head = nn.Conv2d(1, 16, 5, padding=2)
        self.tail = nn.Conv2d(16, 4, 5, padding=2)
        self.layers = nn.Sequential(*(build_conv_prelu(16, 16, 3) for _ in range(5)))

    def forward(self, luma):
        features = self.head(luma)
        return functional.pixel_shuffle(self.tail(self.layers(features) + features) + luma, 2)


class ECBSR(nn.Module):
    """Zhang et al. (2021), reparameterized."""

    set5 = 37.33

    def __init__(self):
        super().__init__()
        hidden_layers = [build_conv_prelu(16, 16, 3) for _ in range(4)]
        self.layers = nn.Sequential(build_conv_prelu(1, 16, 3), *hidden_layers, nn.Conv2d(16, 4, 3, padding=1))

    def forward(self, luma):
        return functional.pixel_shuffle(self.layers(luma) + luma, 2)


PEERS = {"FSRCNN": FSRCNN, "SESR-M5": SESR, "ECBSR-M4C16": ECBSR}


def replace_prelu_with_relu(network):
    """Replace PReLU in `network` with ReLU, which runtimes fuse into a convolution. Published scores do not apply."""
    for module in network.modules():
        for name, child in module.named_children():
            if isinstance(child, nn.PReLU):
                setattr(module, name, nn.ReLU())
    return network
