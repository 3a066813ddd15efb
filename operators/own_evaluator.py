"""A custom evaluator: a plain PyTorch loop on one photo. Sized to run in seconds."""

import torch
from pymoo.optimize import minimize
from skimage import data
from torch.nn import functional

from sr_moo import Evaluation
from sr_moo.networks import SRNetwork
from sr_moo.operators import GuidedGA
from sr_moo.problems import ConstrainedSRProblem

PHOTO = torch.tensor(data.astronaut()).permute(2, 0, 1)[None] / 255
TRAIN_HR, VAL_HR = PHOTO[..., 80:128, 180:228], PHOTO[..., 128:176, 180:228]


class AdamEvaluator:
    scale, steps, seed = 2, 15, 0

    def evaluate(self, request):
        network = SRNetwork(request.architecture, self.scale, request.seed)
        optimizer = torch.optim.Adam(network.parameters(), 1e-3)
        for _ in range(request.steps):
            optimizer.zero_grad()
            functional.l1_loss(network(functional.avg_pool2d(TRAIN_HR, 2)), TRAIN_HR).backward()
            optimizer.step()
        with torch.no_grad():
            outputs = network.reconstructions(functional.avg_pool2d(VAL_HR, 2), range(len(network.blocks) + 1))
        psnr_by_depth = torch.stack([-10 * functional.mse_loss(output, VAL_HR).log10() for output in outputs])
        return Evaluation(psnr=psnr_by_depth[-1].item(), credits=psnr_by_depth.diff().tolist())


problem = ConstrainedSRProblem(AdamEvaluator(), "tiny", max_params="40K")
result = minimize(problem, GuidedGA(pop_size=4), ("n_gen", 2), seed=1)
print(f"{-result.F[0]:.2f} dB: {problem.decode(result.X)}")
