"""A custom block type. Search with it: sr-moo search --blocks problems/blocks.py --out runs/own"""

from torch import nn

import sr_moo


class Gated(nn.Module):
    def __init__(self, width, kernel):
        super().__init__()
        self.values = nn.Conv2d(width, width, 3, padding=1)
        self.gates = nn.Conv2d(width, width, kernel, padding=kernel // 2, groups=width)

    def forward(self, x):
        return x + self.values(x.relu()) * self.gates(x).sigmoid()


GATED = sr_moo.ModuleBlocks(Gated, kernel=[3, 5, 7], out=[16, 24, 32])
