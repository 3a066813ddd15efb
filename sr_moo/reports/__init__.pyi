from .diagrams import plot_architecture as plot_architecture
from .diagrams import plot_crops as plot_crops
from .plots import plot_credits as plot_credits
from .plots import plot_elite_psnr as plot_elite_psnr
from .plots import plot_front as plot_front
from .plots import plot_hypervolume as plot_hypervolume
